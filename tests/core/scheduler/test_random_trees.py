"""Random controller trees against a plain interpreter, and against their own journals."""

import asyncio
import json
import random
from math import inf

import pytest

from scaffold import CallTask, ParallelProcess, ScaffoldingLlm
from tests.core.helpers import say
from tests.core.trees import Interpreter, Shape, Timed, later, simplify, simulate, tree

SEEDS = range(150)


def limits(seed):
    """When this request is cancelled, and when it times out."""
    rng = random.Random(f"limits {seed}")
    return [rng.uniform(1, 15) if rng.random() < 0.15 else inf for _ in range(2)]


def schedule(shape, seeds=SEEDS, **settings):
    """Each seed's handle and how long it ran, and how many calls the worker got."""
    worker, opened, handles, seconds = Timed(), [], {}, {}

    def controller(prompt):
        seed, loop = int(prompt), asyncio.get_running_loop()
        started, cancel_at = loop.time(), limits(seed)[0]
        if cancel_at < inf and not shape.repeatable:
            loop.call_later(cancel_at, handles[seed].cancel)
        try:
            return (yield from tree(seed, shape, opened))
        finally:
            seconds[seed] = loop.time() - started

    async def main():
        async with ScaffoldingLlm(controller, worker, **settings) as llm:
            for seed in seeds:
                timeout = None if shape.repeatable else limits(seed)[1]
                handles[seed] = llm.generate_async(str(seed), timeout=timeout)
            await asyncio.gather(*handles.values(), return_exceptions=True)

    simulate(main())
    statuses = {node.status for handle in handles.values() for node in handle.trace.walk()}
    assert (worker.running, opened, statuses) == (0, [], {"done", "failed", "cancelled"})
    return handles, seconds, worker.calls


def outcome(handle):
    return simplify(handle.error or handle.output)


def errors(*handles):
    return {simplify(node.error) for handle in handles for node in handle.trace.walk()} - {None}


def interpret(seed, shape, budget=inf):
    """A request's outcome, how long it runs, and its tokens."""
    interpreter, (cancel_at, timeout) = Interpreter(budget), limits(seed)
    end, value = interpreter.play(tree(seed, shape, []), 0, min(cancel_at, timeout))
    if end == inf:
        end, value = min((cancel_at, "RequestCancelled"), (timeout, "TimeoutError"))
    return simplify(value), pytest.approx(end), interpreter.spent


@pytest.mark.parametrize("cap", [1, 64])
def test_the_scheduler_agrees_with_the_interpreter(cap):
    handles, seconds, calls = schedule(Shape(), max_parallel_requests=cap)
    for seed, handle in handles.items():
        assert (outcome(handle), seconds[seed]) == interpret(seed, Shape())[:2], seed
    assert sum(handle.usage.calls for handle in handles.values()) == calls
    assert errors(*handles.values()) == {"ValueError", "TimeoutError", "RequestCancelled"}


@pytest.mark.parametrize("budget", [9, 30])
def test_under_a_budget_serial_trees_agree_to_the_token(budget):
    shape = Shape(serial=True)
    handles, seconds, _ = schedule(shape, token_budget=budget)
    for seed, handle in handles.items():
        got = outcome(handle), seconds[seed], handle.usage.completion_tokens
        assert got == interpret(seed, shape, budget), seed
    assert len(errors(*handles.values())) == 4


@pytest.mark.parametrize("ties", [False, True])
def test_no_tree_overspends_or_is_refused_before_zero(ties):
    handles, _, _ = schedule(Shape(ties=ties), token_budget=30)
    refused = [handle for handle in handles.values() if "BudgetExceeded" in errors(handle)]
    assert max(handle.usage.completion_tokens for handle in handles.values()) == 30
    assert {handle.usage.completion_tokens for handle in refused} == {30}
    assert len(refused) > 10


@pytest.mark.parametrize(("budget", "ties"), [(None, True), (30, True), (60, False)])
def test_a_rerun_ends_the_same_with_no_calls_and_no_new_lines(tmp_path, budget, ties):
    journal, shape = tmp_path / "run.jsonl", Shape(repeatable=True, ties=ties)
    first, _, _ = schedule(shape, token_budget=budget, journal=journal)
    stored = journal.read_bytes()
    second, _, calls = schedule(shape, token_budget=budget, journal=journal)
    for seed in SEEDS:
        before, after = first[seed], second[seed]
        assert (outcome(after), after.usage) == (outcome(before), before.usage), seed
    assert (calls, journal.read_bytes() == stored) == (0, True)


def test_a_grant_cancelled_before_its_job_began_goes_to_the_same_task_on_a_rerun(tmp_path):
    """Within one turn of the loop: a refund, a race that cancels its taker, and a new asker."""

    def sample(seconds, tokens=10):
        return say("t", max_tokens=10, data={"seconds": seconds, "tokens": tokens, "stopping": 0})

    def asks_late():
        yield CallTask(fn=later, args=("", 1 + 2e-10))
        return (yield sample(1))

    def race():
        branches = [CallTask(fn=later, args=("", 1 + 1e-10)), sample(1)]
        return (yield ParallelProcess(branches, until=len))

    def controller(prompt):
        branches = [sample(1, tokens=1), asks_late(), race(), sample(1)]
        return (yield ParallelProcess(branches, return_exceptions=True))

    async def main():
        settings = {"token_budget": 11, "journal": tmp_path / "run.jsonl"}
        async with ScaffoldingLlm(controller, Timed(), **settings) as llm:
            return outcome(await llm.generate_async("q"))

    assert simulate(main()) == simulate(main()) == ["tx1", "BudgetExceeded", [""], "tx10"]


def test_after_a_crash_every_finished_call_is_replayed(tmp_path):
    journal, shape = tmp_path / "run.jsonl", Shape(repeatable=True, ties=True)
    schedule(shape, range(60), token_budget=60, journal=journal)
    lines = journal.read_bytes().splitlines(keepends=True)
    kept = lines[: len(lines) // 2]
    journal.write_bytes(b"".join(kept))
    handles, _, _ = schedule(shape, range(60), token_budget=60, journal=journal)
    nodes = [node for handle in handles.values() for node in handle.trace.walk()]
    replayed = sum(node.replayed and node.status == "done" for node in nodes)
    assert replayed == sum("replayable" in json.loads(line) for line in kept) > 100
