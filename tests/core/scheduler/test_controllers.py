"""What a controller may yield, and what it gets back."""

import asyncio
import sys
import threading
from enum import Enum

import pytest

from scaffold import (
    CallTask,
    ConfigError,
    Controller,
    ParallelProcess,
    RewardTask,
    ScaffoldingLlm,
    ScoreTask,
    Task,
    TaskCollection,
    TokenCounter,
    WorkerError,
    run,
    run_parallel,
)
from scaffold.workers import FunctionWorker
from tests.core.helpers import PATIENCE, Puppet, echo, run_one, say, sent_back, texts


class Counting(Controller):
    def __init__(self):
        self.seen = []

    def generate(self, prompt):
        self.seen.append((yield say(prompt)).text)
        return self.seen


def test_a_task_a_list_and_a_parallel_process():
    assert sent_back(say("a")).text == "a"
    assert texts(sent_back([say("a@2"), say("b@1"), say("c")])) == ["a", "b", "c"]
    assert texts(sent_back(ParallelProcess([echo("a@1"), say("b")]))) == ["a", "b"]
    assert sent_back([]) == sent_back(ParallelProcess([])) == []


def test_functions_classes_and_typed_helpers_nest():
    counting = Counting()

    def outer(prompt):
        first = yield from counting(prompt)
        [second] = yield from run_parallel([counting("b")])
        return first, second, (yield from run(say("c"))).text

    assert run_one(outer).output == (["q"], ["b"], "c")
    assert counting.seen == []


@pytest.mark.parametrize("depth", [50, 1200])
def test_depth_needs_neither_slots_nor_stack(depth):
    def nested(level):
        if level == 0:
            return (yield say("bottom")).text
        return (yield ParallelProcess([nested(level - 1)], limit=1))[0]

    assert run_one(nested, prompt=depth, max_parallel_requests=1).output == "bottom"


def test_branches_start_in_order_and_within_the_limit():
    worker, prompts = Puppet(), [f"{i}@{i % 3}" for i in range(9)]
    results = sent_back(ParallelProcess(map(echo, prompts), limit=3), worker)
    assert (worker.prompts, worker.peak, texts(results)) == (prompts, 3, list("012345678"))


def test_until_sees_a_growing_prefix_and_that_list_is_sent_back():
    worker, asked = Puppet(), []

    def two(results):
        asked.append((results, texts(results)))
        return len(results) == 2

    branches = [say("a@3"), say("b@2"), say("fail"), say("d"), say("hang")]
    results = sent_back(ParallelProcess(branches, until=two), worker)
    assert [seen for _, seen in asked] == [["a"], ["a", "b"]]
    assert results is asked[-1][0]
    assert worker.cancelled == ["hang"]


def test_under_until_a_failure_counts_when_its_turn_comes():
    asked = []
    error = sent_back(ParallelProcess([say("a@2"), say("fail")], until=asked.append))
    assert (type(error), len(asked)) == (ValueError, 1)


def test_arrival_order():
    race = ParallelProcess([say("hang"), say("b@2"), say("c@1")], ordered=False, until=len)
    assert texts(sent_back(race)) == ["c"]
    assert texts(sent_back(ParallelProcess([say("a@1"), say("b")], ordered=False))) == ["b", "a"]


def test_until_may_yield_tasks():
    def is_b(results):
        return (yield CallTask(fn=str.__eq__, args=(results[-1].text, "b")))

    worker = Puppet()
    results = sent_back(ParallelProcess(map(say, "abcd"), until=is_b, limit=1), worker)
    assert texts(results) == worker.prompts == ["a", "b"]


def test_a_failure_cancels_its_siblings_and_closes_every_generator():
    closed, worker = [], Puppet()

    def branch(prompt):
        try:
            yield ParallelProcess([echo(prompt)])
        finally:
            closed.append(prompt)

    branches = [branch(prompt) for prompt in ["hang"] * 7 + ["fail@1", "never starts"]]
    error = sent_back(ParallelProcess(branches, limit=8), worker)
    assert repr(error) == "ValueError('fail')"
    assert (worker.cancelled, worker.running, len(closed)) == (["hang"] * 7, 0, 8)
    assert all(branch.gi_frame is None for branch in branches)


def test_return_exceptions_and_timeout():
    def at_once():
        return "ready"
        yield

    worker, branches = Puppet(), [at_once(), say("hang"), say("never starts")]
    results = sent_back(
        ParallelProcess(branches, limit=1, timeout=0.05, return_exceptions=True), worker
    )
    assert [type(result) for result in results] == [str, TimeoutError, TimeoutError]
    assert worker.prompts == worker.cancelled == ["hang"]
    assert isinstance(sent_back(ParallelProcess([say("hang")], timeout=0.01)), TimeoutError)
    failed, fine = sent_back(ParallelProcess([say("fail"), say("b@1")], return_exceptions=True))
    assert (type(failed), fine.text) == (ValueError, "b")


def test_a_branch_that_will_not_close_harms_nothing(caplog):
    def stubborn():
        try:
            yield say("hang")
        finally:
            yield say("again")

    assert texts(sent_back(ParallelProcess([say("a@1"), stubborn()], until=len))) == ["a"]
    assert "being closed" in caplog.text


@pytest.mark.parametrize(
    ("item", "fix"),
    [
        (echo("a"), "yield from inner"),
        ([echo("a")], "ParallelProcess"),
        ("text", "GenerationTask(prompt=text)"),
        (None, "`return` the output"),
        ([[say("a")]], "flat list"),
    ],
)
def test_a_wrong_yield_shows_the_fix(item, fix):
    error = sent_back(item)
    assert isinstance(error, ConfigError)
    assert fix in str(error)


def test_a_generator_runs_once():
    with pytest.raises(ConfigError, match="for _ in range"):
        ParallelProcess([echo("a")] * 2)
    spent = ParallelProcess([echo("a")])
    assert texts(sent_back(spent)) == ["a"]
    assert "only once" in str(sent_back(spent))


@pytest.mark.parametrize(
    "options",
    [{"branches": [echo]}, {"branches": say("a")}, {"limit": 0}, {"timeout": -1}, {"until": 3}],
)
def test_a_wrong_parallel_process(options):
    with pytest.raises(ConfigError):
        ParallelProcess(**{"branches": []} | options)


def test_what_is_no_controller_is_refused():
    async def asynchronous(prompt):
        yield

    for controller, cause in ((Counting, "instance"), (asynchronous, "async"), ("a", "generator")):
        with pytest.raises(ConfigError, match=cause):
            ScaffoldingLlm(controller, Puppet())
    assert "without yielding" in str(run_one(str.upper).error)


def test_a_request_fails_alone_with_its_own_error():
    class Fragile(Controller):
        clones = 0

        def clone(self):
            self.clones += 1
            return self if self.clones > 1 else {}["clone"]

        def generate(self, prompt):
            yield ParallelProcess([say("a")], until=lambda _: prompt == "until" and 1 / 0)
            if prompt == "exit":
                sys.exit(3)
            if prompt == "thread":
                yield CallTask(fn=sys.exit)
            return None if prompt == "none" else int(prompt)

    with ScaffoldingLlm(Fragile(), Puppet()) as llm:
        *failed, none, fine = llm.generate(["0", "until", "exit", "thread", "x", "none", "7"])
    errors = [KeyError, ZeroDivisionError, SystemExit, SystemExit, ValueError]
    assert [type(result.error) for result in failed] == errors
    assert (none.output, none.text, fine.output, fine.text) == (None, "", 7, "7")


def test_tags():
    class Size(Enum):
        SMALL = 1
        BIG = "big"

    workers = {Size.SMALL: FunctionWorker(lambda t: "s"), Size.BIG: FunctionWorker(lambda t: "b")}
    tasks = [say("q", worker_tag=tag) for tag in (Size.SMALL, Size.BIG, "big")]
    assert texts(sent_back(tasks, workers)) == ["s", "b", "b"]
    error = sent_back(say("q", worker_tag="huge"), workers)
    assert isinstance(error, ConfigError)
    assert all(name in str(error) for name in ("'huge'", "'big'", "'Size.SMALL'"))


def test_a_task_of_the_users_own():
    class Add(Task[int]):
        worker_tag: str = "sums"
        terms: list[int]

    worker = FunctionWorker(lambda task: sum(task.terms) + task.data)
    assert sent_back(Add(terms=[1, 2], data=4), {"sums": worker}) == 7


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (say("q"), "Generation"),
        (ScoreTask(prompt="q", continuation="a"), "Score"),
        (RewardTask(prompt="q", response="a", worker_tag="generation"), "Reward"),
    ],
)
def test_a_result_of_the_wrong_type(task, expected):
    error = sent_back(task, FunctionWorker(lambda task: None))
    assert isinstance(error, WorkerError)
    assert f"must return a {expected}" in str(error)


def test_call_tasks_run_side_by_side_off_the_loop_and_are_no_model_calls():
    both = threading.Barrier(2, timeout=PATIENCE)

    def controller(prompt):
        places = yield [CallTask(fn=both.wait)] * 2
        return sorted(places), (yield CallTask(fn=asyncio.sleep, args=(0, "awaited")))

    result = run_one(controller)
    assert (result.output, result.usage.calls) == (([0, 1], "awaited"), 0)


def test_task_collections_are_per_request_and_see_nested_tasks():
    class Log(TaskCollection):
        def __init__(self):
            self.events = []

        def on_task(self, task):
            self.events.append(task.prompt)

        def on_result(self, task, result):
            self.events.append(result.text.upper())

    def controller(prompt):
        yield ParallelProcess([echo(prompt, max_tokens=5)])
        yield say("z")

    controller.task_collections = {"log": Log, "tokens": TokenCounter}
    with ScaffoldingLlm(controller, Puppet()) as llm:
        assert llm.generate("a").task_collections == {}
        llm.enable_output_task_collection()
        a, b = (result.task_collections for result in llm.generate(["a", "b"]))
    assert (a["log"].events, b["log"].events) == (list("aAzZ"), list("bBzZ"))
    assert (a["tokens"].prompt_tokens, a["tokens"].completion_tokens) == (6, 6)
