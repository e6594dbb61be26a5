"""The caller's context variables, and nobody else's, reach all that a request runs."""

import asyncio
from contextvars import ContextVar

import pytest

from scaffold import CallTask, ParallelProcess, ScaffoldingLlm
from scaffold.workers import FunctionWorker
from tests.core.helpers import echo, run_one, say, texts

user = ContextVar("user", default="nobody")
site = ContextVar("site", default="nowhere")


async def user_later(task):
    await asyncio.sleep(0)
    return user.get()


def as_user(name, call, *arguments):
    token = user.set(name)
    try:
        return call(*arguments)
    finally:
        user.reset(token)


@pytest.mark.parametrize("cap", [1, 3])
@pytest.mark.parametrize("slots", [None, 1])
@pytest.mark.parametrize("fn", [user_later, lambda task: user.get()])
def test_each_request_keeps_its_callers_variables(fn, slots, cap):
    def controller(prompt):
        before = user.get()
        sample, called = yield [say(prompt), CallTask(fn=user.get)]
        return {before, sample.text, called, user.get()}

    worker = FunctionWorker(fn, max_concurrency=slots)
    with ScaffoldingLlm(controller, worker, max_parallel_requests=cap) as llm:
        handles = [as_user(name, llm.generate_async, "q") for name in "abc"]
        assert [handle.output for handle in handles] == [{"a"}, {"b"}, {"c"}]


def branch(name):
    token = user.set(name)
    try:
        return (yield from echo(name)).text
    finally:
        user.reset(token)


def test_what_a_branch_sets_reaches_its_own_tasks_only(caplog):
    async def answer(task):
        await asyncio.sleep(60 if task.prompt == "cancelled" else 0)
        return user.get()

    def controller(prompt):
        branches = map(branch, ["a", "b", "cancelled"])
        names = yield ParallelProcess(branches, until=lambda done: len(done) == 2)
        return [*names, (yield say(prompt)).text]

    result = as_user("caller", run_one, controller, FunctionWorker(answer))
    assert (result.output, caplog.text) == (["a", "b", "caller"], "")


def test_a_batch_sees_the_variables_on_which_its_tasks_agree():
    def controller(prompt):
        site.set("here")
        return (yield ParallelProcess(map(branch, "ab")))

    worker = FunctionWorker(lambda tasks: [f"{user.get()} {site.get()}"] * 2, batch_size=2)
    assert run_one(controller, worker).output == ["nobody here"] * 2
    worker = FunctionWorker(lambda tasks: [user.get()] * len(tasks), batch_size=2)
    with ScaffoldingLlm(echo, worker) as llm:
        assert texts(as_user("a", llm.generate, ["x", "y"])) == ["a", "a"]
