"""The conformance suite must fail a worker that breaks the contract, whichever way it does."""

import asyncio
import logging
from contextlib import aclosing

import pytest

from scaffold import ConfigError, Generation, Token, Usage, Worker, WorkerError
from scaffold.core.contracts.worker import Lifecycle
from scaffold.testing import WORKER_CHECKS, check_worker

PREFIX = "Here is my answer, in three parts. First, this."


@pytest.fixture(scope="module")
def engine(tiny_folder):
    from scaffold.workers import LocalWorker

    with LocalWorker(tiny_folder, device="cpu") as worker:
        yield worker


class Spoiled(Worker):
    """A sound worker, but for what `before` does to its tasks and `after` to what it gives."""

    def __init__(self, inner, before=lambda task: task, after=lambda item: item):
        self.inner, self.before, self.after = inner, before, after

    async def start(self):
        await Lifecycle.of(self.inner).start(self.inner)

    async def run_task(self, task):
        return self.after(await self.inner.run_task(self.before(task)))

    async def stream_task(self, task):
        async with aclosing(self.inner.stream_task(self.before(task))) as items:
            async for item in items:
                yield self.after(item)


def setting(**fields):
    return lambda task: task.model_copy(update=fields)


def changing(kind, **changes):
    def change(item):
        if not isinstance(item, kind):
            return item
        return item.model_copy(update={name: new(item) for name, new in changes.items()})

    return change


def expect_failure(worker, check, why=""):
    with pytest.raises(AssertionError, match=f"failed 1 of 1 checks:\n  {check}: .*{why}"):
        check_worker(worker, check)


def test_a_sound_worker_passes_every_check(engine):
    report = check_worker(Spoiled(engine))
    assert tuple(report) == WORKER_CHECKS
    assert report.pop("unknown_task").startswith("refused: ")
    assert set(report.values()) == {"passed"}


@pytest.mark.parametrize(
    "field",
    [
        *("seed", "top_k", "top_p", "min_p", "stop", "system", "prefix", "raw", "logprobs"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "json_schema", "tools"),
    ],
)
def test_an_ignored_field_fails(engine, field):
    expect_failure(Spoiled(engine, setting(**{field: None})), field)


@pytest.mark.parametrize(
    ("check", "before", "why"),
    [
        ("greedy", setting(temperature=1), "a rerun"),
        ("sampling", setting(temperature=0), "must not be greedy"),
        ("seed", setting(seed=1), "six seeds"),
        ("max_tokens", setting(max_tokens=8), "completion_tokens"),
        ("token_ids", lambda task: setting(prompt=str(task.prompt))(task), "3 token ids"),
        ("chat", lambda task: setting(prompt=str(task.prompt))(task), "one user turn"),
    ],
)
def test_a_misread_task_fails(engine, check, before, why):
    expect_failure(Spoiled(engine, before), check, why)


@pytest.mark.parametrize(
    ("check", "after", "why"),
    [
        ("usage", changing(Generation, usage=lambda _: Usage(calls=1)), "prompt_tokens is 0"),
        ("streaming", changing(Token, text=lambda token: token.text * 2), "streamed text"),
        ("prefix", changing(Generation, raw_text=lambda _: PREFIX), "repeats the prefix"),
        ("usage", changing(Generation, finish_reason=lambda _: "stop"), "no prompt gave"),
    ],
)
def test_a_wrong_result_fails(engine, check, after, why):
    expect_failure(Spoiled(engine, after=after), check, why)


def as_a_whole_turn(task):
    turn = {"role": "assistant", "content": task.prefix}
    return setting(prompt=[*task.messages, turn], prefix=None)(task) if task.prefix else task


def in_the_question(task):
    return setting(prompt=task.prompt + (task.prefix or ""), prefix=None)(task)


@pytest.mark.parametrize("before", [as_a_whole_turn, in_the_question])
def test_a_prefix_that_is_shown_but_not_continued_fails(engine, before):
    expect_failure(Spoiled(engine, before), "prefix", "not continued")


def test_a_worker_that_outlives_its_cancellation_fails(engine):
    class Stubborn(Spoiled):
        async def stream_task(self, task):
            yield Token(text="a")
            try:
                await asyncio.sleep(60)
            finally:
                await asyncio.sleep(3)

    expect_failure(Stubborn(engine), "cancellation", "went on")


def test_a_worker_that_mixes_up_its_requests_fails(engine):
    class Mixer(Spoiled):
        async def run_task(self, task):
            self.latest = task
            await asyncio.sleep(0.01)
            return await super().run_task(self.latest)

    expect_failure(Mixer(engine), "concurrency")


def test_only_a_refusal_that_names_the_field_passes(engine):
    def refusing(message):
        def before(task):
            if task.top_k is not None:
                raise WorkerError(message)
            return task

        return Spoiled(engine, before)

    assert check_worker(refusing("No top_k here."), "top_k") == {"top_k": "refused: No top_k here."}
    expect_failure(refusing("Something went wrong."), "top_k", "Something went wrong")


def test_a_seed_may_be_ignored_with_a_warning(engine):
    def before(task):
        if task.seed is not None:
            logging.getLogger("scaffold").warning("This worker ignores seed.")
        return setting(seed=None)(task)

    assert check_worker(Spoiled(engine, before), ["seed"]) == {"seed": "passed"}


def test_every_failure_is_listed_and_a_wrong_name_is_caught(engine):
    with pytest.raises(AssertionError, match=r"(?s)failed 2 of 3 checks.*stop: .*top_k: "):
        check_worker(Spoiled(engine, setting(stop=None, top_k=None)), ["stop", "greedy", "top_k"])
    with pytest.raises(ConfigError, match="No check is named 'stops'"):
        check_worker(engine, "stops")
