import json
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import combinations, product

import pytest

from scaffold.controllers.answers import extract_answer, same, same_answer, verifier
from scaffold.core.base.errors import WorkerError

pytestmark = pytest.mark.timeout(180)

TOWER = "9^{9^{9^9}}"

EXTRACTED = {
    r"\boxed{3}, but no: \boxed{\frac{1}{\sqrt{2}}}, in 5 steps.": r"\frac{1}{\sqrt{2}}",
    r"\boxed{\{1, 2\}}": r"\{1, 2\}",
    r"\boxed{-6} and then \boxed{12": "-6",
    r"$\boxed{7}$, in \boxed{} as asked": "7",
    r"so $\boxed 9$.": "9",
    "<think>\\boxed{1}</think>It is 2.": "2",
    "maybe \\boxed{1}</think>It is 2.": "2",
    "<think>So far I have 12": None,
    "<answer>\nParis\n</answer> 3": "Paris",
    "#### 1,018\nThat took 3 steps": "1018",
    "#### -$5": "-5",
    "#### 1. Add\nWe get 12.\n#### 2. Double it\nWe get 24.": "24",
    "The answer is -6, since 3 - 9 is that.": "-6",
    "The answer is $1,250.50. It took 3 days.": "1250.50",
    "The answer is 18 eggs over 2 days.": "18",
    "The answer is 18 (9 x 2).": "18",
    "The answer is that she has 18 eggs. Step 4 shows it.": "18",
    "The answer is 5!": "5",
    "In all she has 70+50 = <<70+50=120>>120": "120",
    "The price is x = 19.50 / 0.75 = <<19.50/0.75=26.0>>26.": "26",
    "**Final answer:** **42**": "42",
    "### Final Answer\n\n$$\nx^2 + 1\n$$\nFor all 3 cases.": "x^2 + 1",
    r"The answer is \(2\sqrt{3}\) units, by rule 4.": r"2\sqrt{3}",
    "The answer is $3$ or $4$.": "3 or 4",
    "The answer is (1, 2).": "(1, 2)",
    "The answer is New York.": "New York",
    "The answer is no, because 3 > 2.": "no",
    "The answer is 7. So the answer is correct.": "7",
    "Answer: Ann has 16 eggs. She eats 3, which leaves 13.": "13",
    "Answer: 16 - 3 = 13\n13 * 2 = 26": "26",
    "Answer: Add them up.\n3 + 4 = 7": "7",
    "Answer: 12\nConfidence: 90": "12",
    "The answer is (c) 14.": "C",
    "Answer: B. 12 apples": "B",
    "The answer is A because 2 is even.": "A",
    "The answer is a dozen.": "a dozen",
    "Of the 4, option D is correct.": "D",
    "B": "B",
    "C) 12": "C",
    "A) 1\nB) 2\nI get 7": "7",
    "A farmer has 3.": "3",
    "It falls to −6.": "-6",
    "She is at -$6.": "-6",
    "pages 10-12": "12",
    "- 6 apples": "6",
    "It is 3/4 of 1 m^2 of H2O": "1",
    "So 3/4.": "3/4",
    "about .5": ".5",
    "Hmm...5": "5",
    "1,2,3": "3",
    "She pays $5 + $6 = $11.": "11",
    r"Hence $x = 2\sqrt{3}$.": r"2\sqrt{3}",
    "We need 2.5 million.": "2.5 million",
    "答案是42。": "42",
    "Yes.": "Yes",
    "No, 15 is 3 times 5.": "No",
    "Yes, I can help. " + "Add them all up. " * 6 + "That makes 42.": "42",
    "positive": "positive",
    "**New York**": "New York",
    r"\[\frac{\cos x}{\sin x}.\]": r"\frac{\cos x}{\sin x}",
    'So the mammal is "B."': "B",
    "2 * 3 = 6 peaches in 3 hours.": "6",
    "5 + 2 = $7.\nSo it costs $7 after 36 months.": "7",
    "5 + 2 = 7.\nSo he is done in 14 days.": "14",
    "No idea.": None,
    "I do not know.": None,
    "": None,
}

# Each row is one answer, and differs from all other rows.
PLAIN = [
    ["1,000", "$1000.00", "1000", r"\$1{,}000", r"1,\!000", r"1\,000", "1e3", "1 thousand"],
    ["0.5", "1/2", r"\frac{1}{2}", ".50", r"\dfrac12", r"$\frac{2}{4}$", r"5 \times 10^{-1}"],
    ["-6", "−6", "-$6", "$-6", "-6.0", r"\frac{-12}{2}"],
    ["6", "+6", "06", "6.", "**6**", r"6\text{ cm}^2"],
    ["7", r"7^\circ", "7 degrees"],
    ["8", r"8\%", "8 percent"],
    ["1 1/2", r"1\frac{1}{2}", "1.5"],
    ["11/2"],
    ["1/3"],
    ["0.333333"],
    ["6 million", "6,000,000"],
    ["1e999999999", "10e999999998"],
    ["9" * 5000],
    ["9" * 4999 + "8"],
    ["east", "East.", r"\text{east}"],
    ["seat"],
    ["no", "No!"],
    ["on"],
    ["B", "(B)", r"\textbf{(B)}", "b"],
    ["???"],
    [""],
]
SYMBOLIC = [
    (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt2}", True),
    ("(x+2)^2", "x^2 + 4x + 4", True),
    ("y = 2x", "2x", True),
    ("1, -2", "-2, 1", True),
    ("2π", r"\pi \cdot 2", True),
    (r"\left( 3, \frac{1}{2} \right)", "(3, 0.5)", True),
    ("2^{10}", "1024", True),
    (r"\frac a2", "a/2", True),
    (r"2\sqrt3", r"\sqrt{12}", True),
    (r"\begin{pmatrix}1/2\\2\end{pmatrix}", r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", True),
    ("(1, 2)", "(2, 1)", False),
    ("(1, 2)", "[1, 2]", False),
    (r"\{1, 2\}", "(2, 1)", False),
    ("2x + y = 5", "x - y = 5", False),
    ("4t", "4", False),
    ("2^{-100}", "2^{-101}", False),
    ("x = 1, y = 2", "2", False),
    ("5 east", "5 west", False),
    ("5 millions", "5", False),
    ("5 sixths", "5", False),
    (r"\frac{1}{", "1", False),
    ("1/0", "2", False),
]
PIECES = [
    *"{}$-10./^_=%é٣²√(\ud800\0",
    *[r"\boxed{", r"\boxed", r"\frac", r"\text{", "$$", r"\(", r"\)", r"\[", r"\]", r"\\"],
    *["<think>", "</think>", "<answer>", "</answer>", "####", "**", "(A)", ",000", "e9", "_8"],
    *[" apples", " cm", "H2", "x=", "3:30", r"\times 10^", "İ"],
    *["the answer is ", "Answer:", " ", "\n", "word", " million", "option "],
]


@pytest.fixture
def no_child(monkeypatch):
    monkeypatch.setattr(same._verifier, "same", lambda *pair: pytest.fail(f"asked about {pair}"))


@pytest.fixture(scope="module")
def checker():
    checker = verifier.Verifier(cpu_seconds=1.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(same, "_verifier", checker)
        yield checker
    checker.close()


@pytest.mark.parametrize(("text", "answer"), EXTRACTED.items())
def test_extract(text, answer):
    assert extract_answer(text) == answer


def test_numbers_and_words_need_no_process(no_child):
    answers = [(row, answer) for row, forms in enumerate(PLAIN) for answer in forms]
    for (row_a, a), (row_b, b) in product(answers, repeat=2):
        assert same_answer(a, b) == (row_a == row_b), (a, b)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("52_8", "52_9", False),
        ("52_8", "52", False),
        ("52_8", "52_{8}", True),
        ("x = 52_8", "x = 52_9", False),
        ("east, 1", "seat, 1", False),
        ("m+n = 12+9 = 21", "21", True),
        ("m+n = 12+9 = 21", "20+1=21", True),
        ("1000-390=610", "1000-5=995", False),
        (r"\frac{4}{2}=\sqrt{4}", r"\sqrt{4}", True),
        ("5 cm", "5 km", False),
        (r"5\text{ hours}", "5 minutes", False),
        ("$5", "5 cents", False),
        (r"\$5", r"5\%", False),
        ("30°C", r"30^\circ F", False),
        ("5 cm^2", "5 cubic centimeters", False),
        ("5 km/h", "5 mph", False),
        ("$5 profit", "$5 loss", False),
        ("5 cm²", "5 square centimetres", True),
        ("60 mph", "60 miles per hour", True),
        ("$5$", "5 cm", True),
        ("$5", "5 dollars per hour", True),
        ("£5", "5 pounds", True),
        ("5 lbs", "5 pounds", True),
        ("5 in total", "5 kg", True),
        ("5 apples", "5 pears", False),
        (r"5\text{ red apples}", r"5\text{ red pears}", False),
        ("5 apples", "5 kg", False),
        ("5 apples", r"5\text{ red apples}", True),
        ("5 apples left", "5 apples in total", True),
        ("5 apples", "5", True),
        ("$5", "5 exactly", True),
        ("20%", "20 percentage points", True),
        ("1 apple", "1 Apples", True),
        ("1 box", "1 boxes", True),
        ("1 glass", "1 glasses", True),
        ("1 house", "1 houses", True),
        ("1 berry", "1 berries", True),
        ("1 cookie", "1 cookies", True),
        ("5 cooks", "5 cookies", False),
        ("5 plans", "5 planes", False),
        ("5 square units", "5 cm^2", True),
        ("$18 every day", "18 dollars daily", True),
        ("H2O", "O2H", False),
        ("H2O", "2HO", False),
        ("2H2O + 1", "2O2H + 1", False),
        ("H2O", r"\text{h2o}", True),
        ("3:30", "1:10", False),
        ("3:30 pm", "1:10 pm", False),
        ("03:30 p.m.", "3:30 PM", True),
        ("2024-01-05", "2024-05-01", False),
        ("2024-01-05", "2024-1-5", True),
        ("1/2/2024", "2/4/2024", False),
        ("3-5", "4-6", False),
        ("1 2 3", "3 2 1", False),
        ("?", "??", False),
        (18, "$18.00", True),
        ({"a": "1"}, {"a": 1}, False),
        ("x + 1", "$x+1$", True),
        (TOWER, TOWER, True),
        ("x+" * 1000, "1", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_exact_rules(no_child, a, b, expected):
    assert same_answer(a, b) is same_answer(b, a) is expected


@pytest.mark.parametrize("text", ["[NaN]", "[" * 600 + "]" * 600], ids=["nan", "deep"])
def test_whatever_json_parses_is_the_same_as_itself(text):
    assert same_answer(json.loads(text), json.loads(text))


def test_random_numbers_are_found_and_compared_exactly(no_child):
    rng = random.Random(0)
    for _ in range(500):
        cents = rng.randint(-(10**9), 10**9)
        written = f"{'-' * (cents < 0)}{rng.choice(['', '$'])}{abs(cents) / 100:,.2f}"
        frame = rng.choice(["So {}.", "#### {}", "The answer is **{}**.", r"\boxed{{{}}}"])
        answer = extract_answer("Take 3 from 5.\n" + frame.format(written))
        assert same_answer(answer, str(Fraction(cents, 100)))
        assert not same_answer(answer, str(Fraction(cents + 1, 100)))


def test_nonsense_never_raises_and_is_symmetric(monkeypatch):
    monkeypatch.setattr(same._verifier, "same", lambda a, b: False)
    rng = random.Random(0)
    for _ in range(2000):
        a, b = ("".join(rng.choices(PIECES, k=rng.randint(0, 8))) for _ in range(2))
        answer = extract_answer(a)
        assert answer is None or answer.strip(), a
        assert same_answer(a, b) is same_answer(b, a)
        assert same_answer(answer, answer)


def test_long_repetition_does_not_hang(monkeypatch):
    monkeypatch.setattr(same._verifier, "same", lambda a, b: False)
    for piece in [*PIECES, "1,", "1.", "1 ", "√(", "1_", "ab_"]:
        text = "1" + piece * (30_000 // len(piece))
        extract_answer(text)
        same_answer(text, "1")


@pytest.mark.parametrize(("a", "b", "expected"), SYMBOLIC)
def test_symbolic(checker, a, b, expected):
    assert same_answer(a, b) is same_answer(b, a) is expected


def test_an_endless_answer_costs_one_time_out_and_harms_no_other(checker, monkeypatch):
    endless, asked = f"(1, {TOWER})", []
    ask = checker._ask
    monkeypatch.setattr(checker, "_ask", lambda question: asked.append(question) or ask(question))
    votes = [endless, r"\sqrt{9}", r"\sqrt{16}", *map(str, range(61))]
    pairs = list(combinations(votes, 2))
    with ThreadPoolExecutor(16) as pool:
        verdicts = pool.map(lambda pair: same_answer(*pair), pairs)
    matches = {pair for pair, verdict in zip(pairs, verdicts, strict=True) if verdict}
    assert matches == {(r"\sqrt{9}", "3"), (r"\sqrt{16}", "4")}
    assert [question for question in asked if endless in question] == [(endless,)]


def test_a_stalled_or_killed_child_leaves_no_wrong_verdict(checker, monkeypatch):
    os.kill(checker._running_child().pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(checker, "_timeout", 0.1)
        assert not same_answer(r"\sqrt{49}", "7")
    assert same_answer(r"\sqrt{49}", "7")
    os.kill(checker._running_child().pid, signal.SIGKILL)
    assert same_answer(r"\sqrt{64}", "8")


def test_verdicts_are_bounded(monkeypatch):
    small = verifier.Verifier(remember=4)
    monkeypatch.setattr(small, "_ask", lambda question: True)
    assert all(small.same(str(n), "x") for n in range(20))
    assert len(small._verdicts) == 4


def test_a_child_that_cannot_start_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "psutil.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WorkerError, match=r"(?s)Math-Verify did not start.*a broken install"):
        verifier.Verifier().same("x+x", "2x")


def test_a_script_with_no_main_guard_and_its_fork(tmp_path):
    (tmp_path / "vote.py").write_text(
        "import os, sys\n"
        "from scaffold.controllers.answers import same_answer\n"
        "print(same_answer('x+x', '2x'), 'sympy' in sys.modules)\n"
        "if os.fork():\n"
        "    os.wait()\n"
        "print(same_answer('y+y', '2y'))\n"
    )
    (tmp_path / "sympy.py").write_text("raise SystemExit('shadowed')")
    done = subprocess.run(
        [sys.executable, "-u", "vote.py"], cwd=tmp_path, capture_output=True, text=True, timeout=150
    )
    assert (done.stdout, done.stderr) == ("True False\nTrue\nTrue\n", "")
