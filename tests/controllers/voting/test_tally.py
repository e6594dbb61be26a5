"""How a vote reads its samples and finds their groups."""

import functools
import itertools
from fractions import Fraction

import pytest

from scaffold import Generation, ScaffoldingLlm, ScaffoldingOutput
from scaffold.controllers import AdaptiveVote, MajorityVote, extract_answer, same_answer
from scaffold.controllers.answers import same
from scaffold.controllers.answers.index import AnswerIndex
from scaffold.controllers.voting import tally
from scaffold.testing import run_scripted
from scaffold.workers import FunctionWorker
from tests.controllers.answers.test_answers import PLAIN, SYMBOLIC

pytestmark = pytest.mark.timeout(180)

BY_CHOICE = functools.partial(extract_answer, choices=["neon", "tin"])
EQUAL = [
    *((a, b) for forms in PLAIN for a, b in itertools.combinations(forms, 2)),
    *((a, b) for a, b, verdict in SYMBOLIC if verdict),
    ("1.414214", r"\sqrt2"),
    ("y = 2x + 1", "2y - 4x = 2"),
    (r"x \geq 7", r"[7, \infty)"),
    (r"\sin^2 x + \cos^2 x - 1", "0"),
    ("xy", r"y \cdot x"),
    ("3-5", "-2"),
    ("03:30", "3:30"),
    ("52_8", "52_{8}"),
    ("x = 5", "5"),
    ("2^{2000}", "4^{1000}"),
    (r"\sin x = \cos x", r"\cos x = \sin x"),
    (18, "$18.00"),
    (Fraction(1, 2), 0.5),
    ({"a": [1], "b": None}, {"b": None, "a": [1.0]}),
    ('{"a": 1, "b": 2}', '{"b":2,"a":1}'),
]


def vote(texts, prompt="q", **options):
    method = MajorityVote(n=len(texts), early_stop=False, **options)
    return run_scripted(method, prompt, texts).output


def test_prose_votes_for_what_it_names():
    output = vote(
        ["It has been Sydney since 1788."] + ["The capital of Australia is Canberra."] * 4
    )
    assert (output.answer, output.confidence) == ("Canberra", 0.8)


def test_our_reader_with_a_hint_knows_of_cuts():
    cut = [Generation(text=text, finish_reason="length") for text in ("neon", "Answer: tin\nSo")]
    output = vote([*cut, "B", "It is tin."], extract=BY_CHOICE)
    assert [each.answer for each in output.candidates] == [None, "B", "B", "B"]


def test_our_reader_with_a_hint_starts_from_an_inner_methods_answer():
    def inner(prompt):
        yield []
        return ScaffoldingOutput(text="Not neon, I think", answer="tin")

    assert run_scripted(MajorityVote(inner, n=1, extract=BY_CHOICE), "q", []).output.answer == "B"


@pytest.mark.parametrize(
    "prompt",
    [
        "Which is a metal?\nA. neon\nB. tin\nAnswer:",
        [{"role": "user", "content": "Which is a metal? (A) neon (B) tin"}],
    ],
)
def test_an_options_text_counts_as_its_letter(prompt):
    output = vote(["A", "A", "Tin", "The answer is (B).", "The answer is tin."], prompt)
    assert (output.answer, output.confidence) == ("B", 0.6)
    assert vote(["Tin", "tin"], prompt).answer == "Tin"


def test_the_index_offers_every_equal_answer():
    for pair in EQUAL:
        assert same_answer(*pair), pair
        for known, new in (pair, pair[::-1]):
            index = AnswerIndex()
            index.add(known)
            assert index.candidates(new) == [0], (known, new)


def test_tiny_numbers_differ():
    assert not same_answer(r"\frac{1}{500!}", r"\frac{1}{501!}")


@pytest.mark.parametrize(
    ("form", "again", "n"),
    [
        ("1000000000{}", "1000000000{}.0", 800),
        (r"\frac{{{}\sqrt2}}{{x}}", r"\frac{{\sqrt2 \cdot {}}}{{x}}", 80),
    ],
    ids=["integers", "formulas"],
)
def test_only_equal_answers_are_compared(monkeypatch, form, again, n):
    compared, exact = [], same._exact
    monkeypatch.setattr(same, "_exact", lambda *pair: compared.append(pair) or exact(*pair))
    answers = [*map(form.format, range(1, n + 1)), again.format(7)]
    output = vote([rf"\boxed{{{answer}}}" for answer in answers])
    assert (output.answer, output.confidence, len(compared)) == (answers[6], 2 / (n + 1), 1)


def test_numbers_words_and_labels_start_no_child(monkeypatch):
    monkeypatch.setattr(same._verifier, "_verdict", pytest.fail)
    answers = ["1", "east", "H2O", "1.0", "East", "h2o", "2/2"]
    assert vote([rf"\boxed{{{answer}}}" for answer in answers]).confidence == 3 / 7


def test_a_users_same_meets_every_group(monkeypatch):
    monkeypatch.setattr(tally.AnswerIndex, "add", pytest.fail)
    assert vote(["1", "20", "21"], same=lambda a, b: len(a) == len(b)).answer == "20"


def test_later_waves_keep_their_paths():
    """Journals find samples by these paths. Each answer of a new spelling costs one step."""
    replies = iter(["1", "2", "1.0", *["1"] * 9])

    async def reply(task):
        return next(replies)

    with ScaffoldingLlm(AdaptiveVote(max_n=6), FunctionWorker(reply)) as llm:
        trace = llm.generate("q").trace
    steps = {node.path[0] for node in trace.walk() if node.name == "GenerationTask"}
    assert steps == {0, 3}


@pytest.mark.parametrize(
    "form",
    [
        "So the rope is 5 {} long.",
        "The answer is 5 {} in 5 days.",
        "The answer is $5$ {} in all.",
        "We get $2 + 3 = 5$ {} of rope.",
        r"The rope is $\boxed{{5}}$ {}.",
    ],
)
@pytest.mark.parametrize(
    "extract", [extract_answer, functools.partial(extract_answer, kind="number")]
)
def test_a_number_in_prose_votes_with_its_unit(form, extract):
    texts = ["The answer is 5.", *map(form.format, ["cm", "km", "kilometers"]), r"\boxed{5.0 km}"]
    method = MajorityVote(n=5, extract=extract, early_stop=False)
    output = run_scripted(method, "q", texts).output
    assert (output.text, output.answer, output.confidence) == (texts[2], "5", 0.6)
    assert type(output.answer) is str


@pytest.mark.parametrize(
    ("texts", "share"),
    [
        (["She makes $5.", "The answer is 5 dollars a day.", "She has 5 in total.", "5 eggs"], 1),
        (["It is 5 km/h.", "It goes 5 kilometers per hour.", "The answer is 5 kph."], 1),
        (["The answer is $5.", "It costs 5 cents."], 0.5),
        (["It is 5 degrees Celsius.", "It is 5 degrees Fahrenheit."], 0.5),
    ],
)
def test_only_units_that_rule_each_other_out_part_a_vote(texts, share):
    assert vote(texts).confidence == share


def test_units_in_prose_move_no_sample_of_a_journal(tmp_path):
    """The first run groups as the votes did that wrote older journals."""
    seeds = []

    def model(task):
        seeds.append(task.seed)
        return ["It is 5 cm.", "It is 5 km.", "It is 5 km.", "It is 6 km."][task.seed % 4]

    def without_units(text):
        return extract_answer(text)

    for extract in (without_units, extract_answer):
        drawn, worker = len(seeds), FunctionWorker(model, name="v1")
        method = AdaptiveVote(max_n=24, extract=extract)
        with ScaffoldingLlm(method, worker, seed=0, journal=tmp_path / "run.jsonl") as llm:
            results = llm.generate(list("abcdef"))
    nodes = [node for result in results for node in result.trace.walk()]
    assert sum(node.replayed for node in nodes) == drawn < len(seeds)
