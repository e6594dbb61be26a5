"""Reading by the kind of answer, and in more styles and languages."""

import json
import random

import pytest

from scaffold import ConfigError, Generation
from scaffold.controllers.answers import extract_answer, kind_of, same_answer

METALS = ["neon", "tin", "tin oxide", "12 cm", r"$\frac{1}{2}$"]

UNHINTED = {
    # A letter, whatever stands beside it.
    r"\boxed{\textbf{(C)}\ 27}": "C",
    r"\boxed{D. 15}": "D",
    r"\boxed{\text{(A) } -3}": "A",
    r"\boxed{\mathrm{B}}": "B",
    r"The area is $\boxed{54}$. The answer is (B).": "B",
    "We get \\boxed{54}.\n\nSo option E is correct.": "E",
    "The answer is (B).\nNo, that is wrong: \\boxed{54}": "54",
    r"\boxed{B \cup C}": r"B \cup C",
    r"\boxed{(a)(b)}": "(a)(b)",
    r"\boxed{e}": "e",
    "Rail grew after 1850. The best description is (C) Cheaper freight.": "C",
    "That gives 14, which corresponds to option D.": "D",
    "The answer is $\\text{(D)}$.": "D",
    "The answer is [B]": "B",
    "The answer is (C": "C",
    "The answer is (A) -5.": "A",
    "The answer is (B) and (D).": "B, D",
    "The answer is B, A is too small.": "B",
    "ANSWER: $C$": "C",
    "c. 30": "C",
    "3乘以4等于12，所以选C。\n答案：C": "C",
    "共有12种。\n【答案】 D <eoa>": "D",
    "算得12，故选：B．": "B",
    "正确答案是Ａ选项，因为它等于3。": "A",
    "【答案】AC <eoa>": "AC",
    "Es sind 5 mal 6 Stück.\nAntwort: B": "B",
    "Il y en a 12. La bonne réponse est (A).": "A",
    "Son 12. La respuesta correcta es la opción C.": "C",
    "Всего 12. Ответ: D": "D",
    "12個です。答えはBです。": "B",
    "12개입니다. 정답은 C입니다.": "C",
    # Formulas stay whole.
    r"The speed is $3 \times 10^{5}$.": r"3 \times 10^{5}",
    "The speed is 3 × 10^5 m/s in 2020.": "3 × 10^5",
    r"So the solution is $x \geq 7$.": r"x \geq 7",
    r"This leaves \(x \le 7\) for us.": r"x \le 7",
    "So the solution is x >= 7.": "x >= 7",
    r"With 2 cuts, the area is $\pi r$.": r"\pi r",
    r"The roots are \boxed{-4} and \boxed{6}.": "-4, 6",
    r"$x = \boxed{1}$, $x = \boxed{2}$ or $x = \boxed{3}$": "1, 2, 3",
    "\\boxed{5}\n\nSo it is \\boxed{6}": "6",
    # Numbers as other countries write them.
    "Das kostet 3,75 Euro.": "3.75",
    "Die Antwort ist 1.234,5.": "1234.5",
    "Il reste 0,125 litre.": "0.125",
    "The town has 12 500 residents.": "12500",
    "Cela fait 1\u202f250\u202f000,50 €.": "1250000.50",
    "In 2020 500 came.": "500",
    "The answer is $1,2$.": "1,2",
    "The answer is 17:": "17",
    "答案是18元。": "18",
    # JSON.
    '{"reasoning": "Option 2 fails.", "answer": "C"}': "C",
    'Here:\n```json\n{"final_answer": 12, "steps": 3}\n```': "12",
    '{"answer": "New York", "why": "the answer is 5"}': "New York",
    'The form is {"answer": 0}. The answer is 7.': "7",
    # Prose.
    "So the answer is ash birch cedar elm fir oak pine.": "ash birch cedar elm fir oak pine",
    "The capital of Australia is Canberra.": "Canberra",
    "Canberra has been the capital since 1913.": "Canberra",
    "The capital is Canberra, founded in 1913.": "Canberra",
    "It has been Sydney since 1788.": "Sydney",
    "The capital is Paris, a city of 2 million.": "Paris",
    "The total is $1,250.\n\nNote: this assumes 8 hours.": "1250",
    "The ratio is 3:4.": "3:4",
    "The mass is 3.0 kg, so (B).": "B",
    "The war ended in 1945.": "1945",
    "60 / 12 = 5. So Mia can buy 5 tickets with her $60.": "5",
    "She needs 4 hours per 100 miles.": "4",
    "She has 18 eggs. I hope this helps! Shall I try 2 more?": "18",
    "Rail grew after 1850.": None,
    "We add them, as in step 3.": None,
    "Consider these:\n1. Cost\n2. Speed": None,
    "There are 3 views. They differ. Each has merit. People still argue.": None,
    "There are 3 cases. I cannot tell which holds.": None,
    "答案是A或B。\n【答案】题目可能有误": None,
    # A question that the model made up.
    "#### 32\n\nTom has 2 bags of 3. How many is that?\n2 * 3 = 6\n#### 6": "32",
    "#### 32\nQuestion: Add 2 and 4.\nAnswer: 2 + 4 = 6\n#### 6": "32",
    "The answer is (A).\n\nQ: Which is red?\nA: The answer is (C).": "A",
    "#### 32\nWait, is that right?\n#### 6": "6",
    "Question: How many bags?\nAnswer: 2\nQuestion: And apples?\nAnswer: 6": "6",
}


@pytest.mark.parametrize(("text", "answer"), UNHINTED.items(), ids=range(len(UNHINTED)))
def test_with_no_hint(text, answer):
    assert extract_answer(text) == answer


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        ("b", "B"),
        ("tin", "B"),
        ("Tin oxide.", "C"),
        ("The answer is tin, since neon is a gas.", "B"),
        ("Neon glows. The metal is tin.", "B"),
        ("It must be tin oxide. It is not neon.", "C"),
        ("I would say (B), the soft one.", "B"),
        (r"\boxed{0.5}", "E"),
        ("So it is 12.0 cm long.", "D"),
        (r"\boxed{12 \text{ km}}", None),
        ('{"answer": "tin"}', "B"),
        ("The answer is (H).", None),
        ("The answer is 7.", None),
        ("Either neon or tin.", None),
        ("It is tiny.", None),
    ],
)
def test_with_choices_the_answer_is_a_letter(text, letter):
    assert extract_answer(text, choices=METALS) == letter


def test_there_may_be_more_than_ten_choices():
    assert extract_answer("The answer is (M).", choices=list(map(str, range(13)))) == "M"


@pytest.mark.parametrize(
    ("kind", "text", "answer"),
    [
        ("choice", "It is 54.", None),
        ("choice", "Of the 4, (C) fits best.", "C"),
        ("number", r"The area is $\boxed{54}$. The answer is (B).", "54"),
        ("number", r"\boxed{\textbf{(C)}\ 27}", "27"),
        ("number", "The answer is (C) 27.", "27"),
        ("number", "It makes 54. The answer is (B).", "54"),
        ("number", "c. 30", "30"),
        ("number", "It has been Sydney since 1788.", "1788"),
        ("number", "Yes, it makes 12.", "12"),
        ("number", "The answer is Paris.", None),
        ("formula", "The answer is C (n + 1).", "C (n + 1)"),
        ("formula", "So the derivative is 2x + 1.", "2x + 1"),
        ("formula", "x + y", "x + y"),
        ("text", "The answer is 12 Angry Men.", "12 Angry Men"),
        ("text", "The answer is B cells, since they bind.", "B cells"),
        ("text", "Answer: J. K. Rowling", "J. K. Rowling"),
        ("text", "After 3 tries, the gas is carbon dioxide.", "carbon dioxide"),
        ("text", "1. NaOH\n2. HCl", "1. NaOH\n2. HCl"),
        ("text", "Apollo 11", "Apollo 11"),
        ("json", 'Like [1]:\n```json\n{"b": [2], "a": 1}\n```', '{"a": 1, "b": [2]}'),
        ("json", '{"a": {"b": 1}, "c": ', None),
        ("json", "The answer is 5.", None),
    ],
)
def test_with_a_kind(kind, text, answer):
    assert extract_answer(text, kind=kind) == answer


@pytest.mark.parametrize(
    ("text", "letter"),
    [("The answer is tin. Neon", "B"), ("The answer is tin", None), ("It is tin. So", None)],
)
def test_a_hint_does_not_finish_a_cut_statement(text, letter):
    assert extract_answer(Generation(text=text, finish_reason="length"), choices=METALS) == letter


@pytest.mark.parametrize(
    ("kind", "answers"),
    [
        ("choice", ["B", "(C)"]),
        ("number", [12, 0.5, "1,000", r"\frac{1}{2}", "$5", "5 cm"]),
        ("formula", [r"2\sqrt{3}", "x + 1", "[1, 2]", r"\pi"]),
        ("text", ["Paris", "12 Angry Men of 1957", "yes", r"\text{east}", "北京"]),
        ("json", [{"a": 1}, '{"a": 1}', '["a"]']),
    ],
)
def test_a_right_answer_shows_its_kind(kind, answers):
    assert [kind_of(answer) for answer in answers] == [kind] * len(answers)


@pytest.mark.parametrize(
    "hint", [{"kind": "letter"}, {"choices": "AB"}, {"kind": "number", "choices": ["1"]}]
)
def test_a_bad_hint_is_refused(hint):
    with pytest.raises(ConfigError, match=r"kind|choices"):
        extract_answer("B", **hint)


@pytest.mark.parametrize("equation", ["3x + 2y = 6", "2x = 6", "x^2 + y^2 = 6", "x - y = 6"])
def test_an_equation_is_not_its_right_side(equation):
    assert not same_answer(equation, "6")
    assert all(same_answer(f"{name} = 6", "6") for name in ("x", "f(2x)", "m + n", "x_1"))


def test_json_texts_are_compared_by_value():
    assert same_answer(json.dumps({"a": 1, "b": 2}), '{"b":2.0,"a":1}')
    assert not same_answer('{"a": "X"}', '{"a": "x"}')


def test_nonsense_never_raises_under_any_hint():
    pieces = [*'{}[]"$(),.:\n AB1é选', '{"answer":', "Answer:", " is ", r"\boxed{", "#### 1", "Q:"]
    hints = [{"choices": METALS}, *({"kind": k} for k in ("number", "formula", "text", "json"))]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 12))) for _ in range(1000)]
    for text in [*texts, '{"answer":' * 5000, "[" * 5000, '{"answer": ' + "9" * 5000 + "}"]:
        for hint in hints:
            answer = extract_answer(text, **hint)
            assert answer is None or answer.strip(), (text, hint)
