"""What a rerun replays, and what it runs again."""

import json
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from scaffold import (
    CallTask,
    Generation,
    ParallelProcess,
    Reward,
    RewardTask,
    ScaffoldingLlm,
    Task,
    Token,
    TokenCounter,
    ToolCall,
    ToolCallTask,
)
from scaffold.controllers import MajorityVote, Sample
from scaffold.workers import FunctionWorker
from tests.core.helpers import (
    After,
    Puppet,
    Speller,
    echo,
    eventually,
    run_one,
    say,
    sent_back,
    start_script,
    texts,
)


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "run.jsonl"


def calls(item, journal, worker=None, **settings):
    """How many calls a run of `item` makes."""
    worker = worker or Puppet()
    sent_back(item, worker, journal=journal, **settings)
    return len(worker.tasks)


def test_killed_after_3_of_8_samples_then_5_calls_then_none(journal):
    script = """
        from scaffold.controllers import MajorityVote
        class Stalls(Puppet):
            fingerprint = Puppet().fingerprint
            async def run_task(self, task):
                return await super().run_task(task if len(self.tasks) < 3 else say("hang"))
        vote = MajorityVote(n=8, early_stop=False)
        ScaffoldingLlm(vote, Stalls(), seed=1, journal=sys.argv[1]).generate("q")
    """
    with start_script(script, journal) as process:
        try:
            eventually(lambda: journal.exists() and journal.read_text().count("replayable") == 3)
        finally:
            process.kill()
    vote = MajorityVote(n=8, early_stop=False)
    unbroken = run_one(vote, seed=1)
    for expected in (5, 0):
        worker = Puppet()
        result = run_one(vote, worker, seed=1, journal=journal)
        assert len(worker.tasks) == expected
        assert (result.output, result.usage) == (unbroken.output, unbroken.usage)
        assert sum(node.replayed for node in result.trace.walk()) == 8 - expected


def test_a_vote_that_stopped_early_makes_no_calls_and_adds_no_lines(journal):
    class Slowing(Puppet):
        async def run_task(self, task):
            return await super().run_task(task if len(self.tasks) < 5 else say("hang"))

    first, second = Slowing(), Slowing()
    before = run_one(MajorityVote(n=8), first, "42", journal=journal)
    stored = journal.read_bytes()
    after = run_one(MajorityVote(n=8), second, "42", journal=journal)
    assert (len(first.cancelled), second.tasks) == (3, [])
    assert (after.output, after.usage) == (before.output, before.usage)
    assert journal.read_bytes() == stored


def test_nothing_stale_is_replayed_and_nothing_is_forgotten(journal):
    class Other(Puppet):
        fingerprint = "another model"

    variants = [
        lambda: calls(say("q"), journal),
        lambda: calls(say("q"), journal, Other()),
        lambda: calls(say("q", temperature=0), journal),
        lambda: calls(say("q"), journal, Puppet(temperature=0.5)),
        lambda: calls(say("q"), journal, seed=1),
        lambda: calls(say("q"), journal, seed=2),
        lambda: calls(say("q"), journal, token_budget=5),
        lambda: calls(say("q", data={"gold": {1, 2}}), journal),
        lambda: calls(say("q", extra_body={"a": 1}), journal),
        lambda: calls(say("r"), journal),
    ]
    assert [variant() for variant in variants * 2] == [1] * len(variants) + [0] * len(variants)


def test_a_result_from_weights_that_changed_meanwhile_is_not_replayed(journal):
    class Training(Puppet):
        fingerprint = property(lambda self: f"step {len(self.tasks)}")

    assert [calls(say("q"), journal, Training()) for _ in range(2)] == [1, 1]


def test_repeated_prompts_keep_their_own_samples(journal):
    def run(*groups):
        answers = iter("123")
        worker = FunctionWorker(lambda task: next(answers), max_concurrency=1)
        with ScaffoldingLlm(echo, worker, journal=journal) as llm:
            return [text for group in groups for text in texts(llm.generate(group))]

    assert run(["A", "B"], ["A"]) == ["1", "2", "3"]
    assert run(["B", "A", "A", "A"]) == ["2", "1", "3", "1"]


def test_one_llm_replays_what_it_has_just_recorded(journal):
    worker = Puppet()
    with ScaffoldingLlm(Sample(), worker, journal=journal) as llm:
        assert llm.generate("q", seed=1).output == llm.generate("q", seed=1).output
    assert len(worker.tasks) == 1


def test_a_failure_is_tried_again_and_what_follows_it_is_replayed(journal):
    def controller(prompt):
        yield ParallelProcess([say("fail"), say("b")], return_exceptions=True)
        yield say("c")

    for expected in (["fail", "b", "c"], ["fail"]):
        worker = Puppet()
        run_one(controller, worker, journal=journal)
        assert worker.prompts == expected


def test_call_tasks_run_again_without_a_warning(journal, caplog):
    ran = []
    for _ in range(2):
        assert calls([CallTask(fn=ran.append, args=(1,))], journal) == 0
    assert (ran, caplog.text) == ([1, 1], "")


def test_what_json_cannot_hold_runs_again_with_one_warning(journal, caplog):
    tests = (n for n in range(3))
    assert [calls([say("q", data=tests)] * 3, journal) for _ in range(2)] == [3, 3]
    assert caplog.text.count("JSON cannot hold a generator") == 2  # One for each run.
    assert list(tests) == [0, 1, 2]


def test_tools_and_schemas_count_as_their_json_schemas(journal):
    def task(kind):
        def add(a: kind):
            """Adds."""

        class Answer(BaseModel):
            value: kind

        return [say("q", tools=[add]), say("q", json_schema=Answer)]

    assert [calls(task(kind), journal) for kind in (int, int, str)] == [2, 0, 2]


def test_stop_when_replays_only_if_the_watcher_cuts_at_the_same_token(journal):
    made = []
    for count, logprobs in [(3, None), (3, None), (2, None), (9, None), (8, None), (3, 0), (3, 0)]:
        worker = Speller()
        task = say("abcde", stop_when=After(count), logprobs=logprobs)
        assert sent_back(task, worker, journal=journal).text == "abcde"[:count]
        made.append(worker.calls)
    assert made == [1, 0, 1, 1, 0, 1, 0]


@dataclass
class Point:
    x: int


class Locate(Task[list[Point]]):
    pass


class Untyped(Task):
    pass


ODD = "\x00\u2028\r\n\ud800 é \\"
RICH = Generation(
    text="",
    raw_text="<think>a",
    reasoning="a",
    logprobs=[Token(text="a", id=0, logprob=0.0, top_logprobs=[Token(text="b", logprob=-1e999)])],
    tool_calls=[ToolCall(name="f", arguments={"a": [None]})],
)


@pytest.mark.parametrize(
    ("task", "value", "runs"),
    [
        (say("q"), RICH, 1),
        (say("q"), Generation(text="a", raw_text=""), 1),
        (say(ODD), Generation(text=ODD), 1),
        (RewardTask(prompt="q", response="a"), Reward(score=-1e999), 1),
        (ToolCallTask(name="f"), "text", 1),
        (Locate(), [Point(1)], 1),
        (Untyped(), {"a": [1.5]}, 1),
        (Untyped(), None, 1),
        (Untyped(), (1, 2), 2),
        (Untyped(), Point(1), 2),
        (Locate(), object(), 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_result_comes_back_exactly_or_is_made_again(journal, task, value, runs):
    ran = []
    workers = {task.worker_tag: FunctionWorker(lambda task: ran.append(task) or value)}
    assert [sent_back(task, workers, journal=journal) for _ in range(2)] == [value, value]
    assert len(ran) == runs
    for line in journal.read_bytes().splitlines():
        json.loads(line.decode(), parse_constant=pytest.fail)


def test_a_number_too_long_to_print_fails_nothing(journal):
    def controller(prompt):
        yield say(prompt, data=10**5000)
        return (yield CallTask(fn=pow, args=(10, 5000)))

    assert run_one(controller, journal=journal).output == 10**5000


def test_a_replay_is_streamed_and_collected(journal):
    def controller(prompt):
        yield say(prompt)

    controller.task_collections = {"tokens": TokenCounter}
    for _ in range(2):
        with ScaffoldingLlm(controller, Speller(), journal=journal) as llm:
            llm.enable_output_task_collection()
            handle = llm.generate_async("abc", stream=True)
            assert "".join(chunk.text for chunk in handle) == "abc"
        assert handle.task_collections["tokens"].completion_tokens == 3
