import asyncio
import functools
import threading

import numpy as np
import pytest

from scaffold import (
    ConfigError,
    Generation,
    ParallelProcess,
    Reward,
    RewardTask,
    ScaffoldingLlm,
    ToolCallTask,
    WorkerError,
)
from scaffold.workers import FunctionWorker
from tests.core.helpers import PATIENCE, Puppet, echo, eventually, run_one, say, sent_back, texts


def upper(task):
    return task.prompt.upper()


async def upper_async(task):
    return upper(task)


class UpperObject:
    async def __call__(self, task):
        return upper(task)


def shout_all(tasks):
    return [ValueError(task.prompt) if task.prompt == "fail" else upper(task) for task in tasks]


@pytest.mark.parametrize("cap", [None, 2])
@pytest.mark.parametrize(
    "fn",
    [upper, upper_async, UpperObject(), functools.partial(upper_async), lambda t: upper_async(t)],
)
def test_any_callable(fn, cap):
    assert sent_back(say("a"), FunctionWorker(fn, max_concurrency=cap)) == Generation(text="A")


def test_plain_values_become_results():
    worker = FunctionWorker(lambda task: task.data)
    workers = {"reward": worker, "tools": worker}
    for value in (1, np.float32(1), Reward(score=1)):
        task = RewardTask(prompt="q", response="a", data=value)
        assert sent_back(task, workers) == Reward(score=1.0)
    task = RewardTask(prompt="q", response="a", data=True)
    assert sent_back(task, workers) == Reward(score=1.0, scale="probability")
    assert sent_back(ToolCallTask(name="f", data="text"), workers) == "text"


@pytest.mark.parametrize("cap", [None, 1])
def test_an_error_keeps_its_type(cap):
    worker = FunctionWorker(lambda task: {}[task.prompt], max_concurrency=cap)
    assert repr(sent_back(say("a"), worker)) == "KeyError('a')"
    worker = FunctionWorker(lambda task: next(iter(())), max_concurrency=cap)
    assert isinstance(sent_back(say("a"), worker), RuntimeError)


def test_wrong_arguments():
    for fn, options in (("fn", {}), (upper, {"batch_size": 0}), (upper, {"max_concurrency": 0})):
        with pytest.raises(ConfigError):
            FunctionWorker(fn, **options)


def test_max_concurrency_is_reached_and_kept_in_order():
    inner, prompts = Puppet(), [f"{i}@1" for i in range(10)]
    sent_back(list(map(say, prompts)), FunctionWorker(inner.run_task, max_concurrency=3))
    assert (inner.peak, inner.prompts) == (3, prompts)


@pytest.mark.parametrize("cap", [None, 2])
def test_cancelling_stops_an_async_function_and_empties_the_queue(cap):
    started, stopped = [], []

    async def hang(task):
        started.append(task)
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(task)

    with ScaffoldingLlm(echo, FunctionWorker(hang, max_concurrency=cap)) as llm:
        for _ in range(5):
            llm.generate_async("q")
        eventually(lambda: len(started) == (cap or 5))
    eventually(lambda: len(stopped) == (cap or 5))
    assert len(started) == (cap or 5)


def test_a_sync_function_is_abandoned_but_keeps_its_slot():
    go, events = threading.Event(), []

    def block(task):
        events.append(task.prompt)
        go.wait(PATIENCE)
        events.append("end")
        return ""

    worker = FunctionWorker(block, max_concurrency=1)
    with ScaffoldingLlm(echo, worker) as llm:
        llm.generate_async("first")
        eventually(lambda: events)
    with ScaffoldingLlm(echo, worker) as llm:
        second = llm.generate_async("second")
        with pytest.raises(TimeoutError):
            second.result(0.05)
        go.set()
        second.result(PATIENCE)
    assert events == ["first", "end", "second", "end"]


def test_batches_fill_across_requests():
    sizes = []

    def batch(tasks):
        sizes.append(len(tasks))
        return shout_all(tasks)

    with ScaffoldingLlm(echo, FunctionWorker(batch, batch_size=4)) as llm:
        assert texts(llm.generate(list("abcdefghij"))) == list("ABCDEFGHIJ")
    assert sizes == [4, 4, 2]


def test_failures_in_a_batch():
    both = ParallelProcess([say("fail"), say("b")], return_exceptions=True)
    failed, fine = sent_back(both, FunctionWorker(shout_all, batch_size=2))
    assert (type(failed), fine.text) == (ValueError, "B")
    for fn, error in ((lambda _: 1 / 0, ZeroDivisionError), (lambda _: ["one"], WorkerError)):
        assert list(map(type, sent_back(both, FunctionWorker(fn, batch_size=2)))) == [error] * 2


def test_cancelling_one_task_spares_its_batch():
    batches, go = [], threading.Event()

    async def batch(tasks):
        batches.append(tasks)
        await asyncio.to_thread(go.wait, PATIENCE)
        return shout_all(tasks)

    def controller(prompt):
        def impatient():
            yield ParallelProcess([say("a")], timeout=0.05, return_exceptions=True)
            go.set()

        return (yield ParallelProcess([impatient(), echo("b")]))[1]

    assert run_one(controller, FunctionWorker(batch, batch_size=2)).text == "B"
    assert len(batches) == 1


def test_the_fingerprint_follows_the_code_and_not_its_place():
    def of(source):
        names = {}
        exec(source, names)
        return FunctionWorker(names["f"]).fingerprint

    source = "def f(task, n=1): return [word for word in task if word in {'a', 'b'}]"
    assert of(source) == of("\n\n" + source)
    edits = [("'b'", "'c'"), ("n=1", "n=2"), (" in {", " not in {")]
    assert len({of(source), *(of(source.replace(*edit)) for edit in edits)}) == 4
    partials = [FunctionWorker(functools.partial(upper, n=n)).fingerprint for n in (1, 1, 2)]
    assert partials[0] == partials[1] != partials[2]
    assert FunctionWorker(upper, name="v2").fingerprint == "v2"


def test_the_fingerprint_does_not_drift_as_arguments_change():
    worker = FunctionWorker(functools.partial(lambda log, task: log.append(task) or "", []))
    before = worker.fingerprint
    assert run_one(echo, worker).text == ""
    assert worker.fingerprint == before
