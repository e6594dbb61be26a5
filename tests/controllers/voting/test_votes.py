"""Sample, the votes and best-of-N, on scripted results."""

import itertools
import json
import math
import random
import threading
from collections import Counter

import pytest
from pydantic import BaseModel

from scaffold import (
    BudgetExceeded,
    ConfigError,
    Generation,
    GenerationTask,
    Request,
    ScaffoldingLlm,
    ScaffoldingOutput,
    Token,
    WorkerError,
)
from scaffold.controllers import AdaptiveVote, BestOfN, Judge, MajorityVote, Sample, SelfConfidence
from scaffold.testing import run_scripted
from scaffold.workers import FunctionWorker


def vote(texts, **options):
    method = MajorityVote(n=len(texts), **{"early_stop": False, **options})
    return run_scripted(method, "q", texts).output


def boxed(*answers):
    return [rf"\boxed{{{answer}}}" for answer in answers]


def test_a_call_overrides_the_sample():
    method = MajorityVote(Sample(temperature=0.5, max_tokens=9), n=1)
    run = run_scripted(method, "q", ["It is 4 or so"], max_tokens=3, data="gold")
    assert run.tasks == [GenerationTask(prompt="q", temperature=0.5, max_tokens=3, data="gold")]
    assert (run.output.text, run.output.answer, run.output.cut_short) == ("It is 4", None, 1)


def test_a_sign_is_part_of_the_answer():
    output = vote(["So -6.", "It is -6", "3"])
    assert (output.answer, output.text, output.confidence) == ("-6", "So -6.", 2 / 3)


@pytest.mark.parametrize("forms", [("1,000", "$1000.00", "1000"), ("0.5", "1/2", r"\frac{1}{2}")])
def test_forms_of_one_number_are_one_answer(forms):
    assert vote([f"The answer is {form}." for form in forms]).confidence == 1


def test_the_order_of_votes_does_not_change_the_tally():
    for order in itertools.permutations(["0.5", "1/2", "0.50", "0.500001", "2"]):
        output = vote(boxed(*order))
        assert (output.answer in ("0.5", "1/2", "0.50"), output.confidence) == (True, 3 / 5)


@pytest.mark.parametrize("pair", [("east", "seat"), ("52_8", "52_9"), ("(1, 2)", "(2, 1)")])
def test_look_alikes_are_different_answers(pair):
    output = vote(boxed(*pair))
    assert (output.answer, output.confidence) == (pair[0], 0.5)


def test_an_endless_answer_stalls_neither_its_vote_nor_the_loop():
    texts = {"tower": iter(boxed("9^{9^{9^9}}", 3, 4, 3)), "plain": itertools.repeat("1")}

    async def model(task):
        return next(texts[task.prompt])

    with ScaffoldingLlm(MajorityVote(n=4), FunctionWorker(model)) as llm:
        slow = llm.generate_async("tower")
        assert llm.generate("plain").output.answer == "1"
        assert slow.result(timeout=120).output.answer == "3"


def test_failures_and_abstentions_are_not_counted():
    output = vote([WorkerError("down"), "No idea.", "7", "8", "8"])
    assert (output.answer, output.confidence, output.failed) == ("8", 2 / 3, 1)
    assert [each.answer for each in output.candidates] == [None, "7", "8", "8"]
    output = vote(["Ask me later.", "Who knows?"])
    assert (output.text, output.answer, output.confidence) == ("Ask me later.", None, None)
    with pytest.raises(KeyError):
        vote([KeyError("first"), ValueError("second")])


def test_an_early_stop_never_changes_the_winner():
    assert len(vote(["1"] * 8, early_stop=True).candidates) == 5
    rng = random.Random(0)
    for _ in range(200):
        texts = rng.choices(["1", "2", "3", "?"], [4, 3, 1, 1], k=rng.randint(1, 9))
        assert vote(texts, early_stop=True).answer == vote(texts).answer


@pytest.mark.parametrize("wrap", [str, lambda text: ScaffoldingOutput(text=text)])
def test_any_inner_will_do(wrap):
    def shout(prompt):
        return wrap((yield GenerationTask(prompt=prompt)).text + "!")

    assert vote(["1", "2", "2"], inner=shout).answer == "2"
    assert vote(["ab", "c", "d"], inner=shout, extract=len).answer == 2


def test_user_functions_run_off_the_loop_and_get_the_data():
    loop_threads, threads = set(), set()

    async def model(task):
        loop_threads.add(threading.get_ident())
        return "1"

    def note(*args):
        threads.add(threading.get_ident())
        return getattr(args[0], "data", True)

    method = BestOfN(MajorityVote(n=2, same=note), n=2, scorer=note)
    with ScaffoldingLlm(method, FunctionWorker(model)) as llm:
        result = llm.generate(Request("q", data=7))
    assert result.output.score == 7
    assert not threads & loop_threads
    assert {node.task.data for node in result.trace.walk() if node.task} == {7}


class Person(BaseModel):
    name: str
    age: int = 3


@pytest.mark.parametrize("schema", [{"type": "object"}, Person], ids=["schema", "class"])
def test_equal_objects_are_one_answer(schema):
    texts = [
        '{"name": "Bo", "age": 3}',
        '{"name":"Al","age":3}',
        '{"name": "Bo", "age": 3',
        '{ "age": 3.0,\n"name": "Al" }',
    ]
    output = vote(texts, inner=Sample(json_schema=schema))
    assert dict(output.answer) == {"name": "Al", "age": 3}
    assert output.confidence == 2 / 3
    assert output.candidates[2].answer is None


def test_objects_are_compared_as_json():
    texts = ['{"a": [true]}', '{"a": [1]}', '{"a": [1, 2]}', '{"a": [2, 1]}', '{"a": [1]}']
    output = vote(texts, extract=json.loads)
    assert (output.text, output.confidence) == (texts[1], 2 / 5)


STOPS = [(4, 0), (6, 1), (8, 2), (9, 3), (11, 4), (12, 5)]


@pytest.mark.parametrize(("a", "b"), STOPS)
def test_the_beta_rule_first_stops_at(a, b):
    texts = ["1", "2"] * b + ["1"] * 40
    counts = Counter(c.answer for c in run_scripted(AdaptiveVote(), "q", texts).output.candidates)
    assert (counts["1"], counts["2"]) == (a, b)


def test_waves_draw_what_the_serial_rule_would():
    def serial(texts):
        for drawn in range(1, len(texts) + 1):
            a, b, *_ = [*sorted(Counter(texts[:drawn]).values(), reverse=True), 0]
            density = [x**a * (1 - x) ** b for x in ((i + 0.5) / 200 for i in range(200))]
            if sum(density[100:]) / sum(density) >= 0.95:
                break
        return drawn

    rng = random.Random(0)
    for _ in range(100):
        texts = rng.choices("123", [5, 3, 1], k=14)
        assert len(run_scripted(AdaptiveVote(max_n=14), "q", texts).tasks) == serial(texts)


def test_a_wave_runs_at_once():
    waves, texts = [], iter("1211111")

    def model(tasks):
        waves.append(len(tasks))
        return [next(texts) for _ in tasks]

    with ScaffoldingLlm(AdaptiveVote(), FunctionWorker(model, batch_size=40)) as llm:
        assert llm.generate("q").output.confidence == 6 / 7
    assert waves == [4, 3]


def test_an_adaptive_vote_replaces_abstainers_until_the_budget_ends():
    assert len(run_scripted(AdaptiveVote(), "q", ["?", *"11111"]).tasks) == 5
    output = run_scripted(AdaptiveVote(), "q", ["1", *[BudgetExceeded()] * 3]).output
    assert (output.answer, output.budget_exceeded, output.failed) == ("1", True, 0)


def best(texts, rewards, **options):
    script = {"generation": texts, "reward": rewards}
    return run_scripted(BestOfN(n=len(texts), **options), "q", script)


def test_the_best_score_wins_and_a_tie_goes_to_the_first():
    output = best(list("1234"), [0.1, 0.9, WorkerError("down"), 0.9]).output
    assert (output.text, output.score, output.failed) == ("2", 0.9, 1)


def test_weighted_sums_the_scores_of_an_answer():
    output = best(["1", "2", "So 2", "?"], [0.75, 0.25, 0.625, 1], weighted=True).output
    assert (output.text, output.score, output.confidence) == ("So 2", 0.625, 0.875 / 1.625)


def test_good_enough_stops_at_the_first_that_reaches_it():
    run = best(list("123"), [0.5, 0.8, 1.0], good_enough=0.8)
    assert (run.output.text, run.unused) == ("2", ["3", 1.0])


def test_self_confidence():
    def said(text, *logprobs):
        return [Token(text=text * (i == 0), logprob=each) for i, each in enumerate(logprobs)]

    texts = [said("1", -0.9), said("2", -0.4, -0.6), said("1", -1.0)]
    output = best(texts, [], scorer=SelfConfidence()).output
    assert (output.answer, output.score) == ("2", -0.5)
    output = best(texts, [], scorer=SelfConfidence(), weighted=True).output
    ones = math.exp(-0.9) + math.exp(-1)
    assert (output.answer, output.confidence) == (
        "1",
        pytest.approx(ones / (ones + math.exp(-0.5))),
    )
    with pytest.raises(ConfigError, match="needs log-probabilities"):
        best([Generation(text="1")], [], scorer=SelfConfidence())


def test_a_judge_gets_the_data_but_not_the_sampling():
    judge = Judge(r"{prompt} | {response} | \boxed{} {x}", worker_tag="judge")
    script = {"generation": ["{prompt}", "b"], "judge": ["Score: 3/10", "I give it 7 out of 10."]}
    run = run_scripted(BestOfN(n=2, scorer=judge), "q", script, max_tokens=1, top_k=5, data=9)
    asked = run.tasks[1]
    assert (run.output.text, run.output.score) == ("b", 7)
    assert asked.prompt == r"q | {prompt} | \boxed{} {x}"
    assert (asked.max_tokens, asked.temperature, asked.top_k, asked.data) == (512, 0, None, 9)


@pytest.mark.parametrize(
    ("reply", "score"),
    [("**Score:** 8.5\nSee step 2.", 8.5), ("Rating: [[6]]", 6), ("4, on a scale of 0 to 10", 4)],
)
def test_a_judge_reads_a_rating(reply, score):
    assert run_scripted(BestOfN(n=1, scorer=Judge()), "q", ["a", reply]).output.score == score


def test_a_judge_that_gives_no_score():
    method = BestOfN(n=1, scorer=Judge())
    with pytest.raises(WorkerError, match="holds no score: 'Lovely'"):
        run_scripted(method, "q", ["a", "Lovely"])
    output = run_scripted(method, "q", ["a", BudgetExceeded()]).output
    assert (output.text, output.score, output.budget_exceeded) == ("a", None, True)


@pytest.mark.parametrize("value", [None, "high", math.nan])
def test_a_scorer_must_give_a_number(value):
    with pytest.raises(ConfigError, match="must return a number"):
        best(["1"], [], scorer=lambda task: value)


def test_a_scorer_gets_a_prompt_of_any_shape():
    def ask(row):
        return (yield GenerationTask(prompt=row["question"]))

    method = BestOfN(ask, n=2, scorer=lambda task: task.response == task.prompt["gold"])
    assert run_scripted(method, {"question": "q", "gold": "2"}, ["1", "2"]).output.text == "2"
