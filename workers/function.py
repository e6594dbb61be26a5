"""A Python function as a worker."""

import asyncio
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextvars import Context, copy_context
from itertools import islice
from typing import Any

from scaffold.core.base.errors import ConfigError, WorkerError, check_count
from scaffold.core.contracts.results import Generation, as_reward
from scaffold.core.contracts.tasks import GenerationTask, RewardTask
from scaffold.core.contracts.threads import DEFAULT_THREADS, Threads, is_async
from scaffold.core.contracts.worker import Worker


class FunctionWorker(Worker):
    """Answers each task with `fn(task)`. A string becomes a `Generation`, a number a `Reward`.

    Args:
        fn: A sync or async function. A sync one runs on a thread, which is abandoned on cancel.
        max_concurrency: The most calls of `fn` at a time, abandoned ones included. By default
            there is no cap on an async function, 64 besides abandoned ones on a sync one, and 1
            on batches, so that the next batch fills while this one runs.
        batch_size: `fn` takes a list of up to this many tasks, and returns their results in
            order. An exception in that list fails its task alone.
        name: The fingerprint. By default that is a hash of `fn` and of all that it reaches.
    """

    _not_in_fingerprint = (
        *Worker._not_in_fingerprint, "_slots", "_batch_size", "_threads", "_queue", "_jobs",
    )  # fmt: skip

    def __init__(
        self,
        fn: Callable[[Any], Any],
        *,
        max_concurrency: int | None = None,
        batch_size: int | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(fn):
            raise ConfigError(f"FunctionWorker needs a function, not {reprlib.repr(fn)}.")
        check_count("max_concurrency", max_concurrency, optional=True)
        check_count("batch_size", batch_size, optional=True)
        self._fn = fn
        self._is_async = is_async(fn)
        self._slots = max_concurrency or (1 if batch_size else None)
        self._batch_size = batch_size
        self._given_fingerprint = name
        self._reset()

    async def start(self) -> None:
        self._reset()  # A forked child inherits its parent's queue.

    async def run_task(self, task: Any) -> Any:
        if self._slots is None:
            return _as_result(task, await self._call(task))
        loop = asyncio.get_running_loop()
        reply = loop.create_future()
        self._queue[reply] = (task, copy_context())
        loop.call_soon(self._dispatch)  # Later, so that tasks yielded together share a batch.
        try:
            value, error = await reply
        except asyncio.CancelledError:
            self._withdraw(reply)
            raise
        if error is not None:
            raise error
        return _as_result(task, value)

    def _reset(self) -> None:
        self._threads = Threads(self._slots or DEFAULT_THREADS)
        # A dict would get slower with each entry taken from its front.
        self._queue: OrderedDict[asyncio.Future[Any], tuple[Any, Context]] = OrderedDict()
        self._jobs: dict[asyncio.Task[None], list[asyncio.Future[Any]]] = {}

    async def _call(self, argument: Any) -> Any:
        if self._is_async:
            return await self._fn(argument)
        return await self._threads.call(self._fn, argument)

    def _dispatch(self) -> None:
        while self._queue and len(self._jobs) < (self._slots or 1):
            wanted = (reply for reply in self._queue if not reply.cancelled())
            replies = list(islice(wanted, self._batch_size or 1))
            if not replies:
                return
            tasks, contexts = zip(*map(self._queue.pop, replies), strict=True)
            job = asyncio.create_task(self._serve([*tasks], replies), context=_common(*contexts))
            self._jobs[job] = replies
            job.add_done_callback(self._free_slot)

    def _free_slot(self, job: asyncio.Task[None]) -> None:
        del self._jobs[job]
        self._dispatch()

    def _withdraw(self, reply: asyncio.Future[Any]) -> None:
        if self._queue.pop(reply, None) is None and self._is_async:
            for job, replies in self._jobs.items():
                if reply in replies and all(other.done() for other in replies):
                    job.cancel()

    async def _serve(self, tasks: list[Any], replies: list[asyncio.Future[Any]]) -> None:
        outcomes: list[tuple[Any, BaseException | None]]
        try:
            if self._batch_size is None:
                outcomes = [(await self._call(tasks[0]), None)]
            else:
                values = _as_list(await self._call(tasks), len(replies))
                outcomes = [
                    (item, item if isinstance(item, Exception) else None) for item in values
                ]
        except BaseException as error:
            outcomes = [(None, error)] * len(replies)
        for reply, outcome in zip(replies, outcomes, strict=True):
            if not reply.done():
                reply.set_result(outcome)


def _common(first: Context, *others: Context) -> Context:
    """The variables on which a batch's tasks agree, so that no caller's pass for another's."""
    common = Context()
    for variable, value in first.items():
        if all(variable in other and other[variable] is value for other in others):
            common.run(variable.set, value)
    return common


def _as_list(values: object, count: int) -> list[Any]:
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        values = list(values)
        if len(values) == count:
            return values
    raise WorkerError(
        f"A batched function must return one result for each of its {count} task(s), "
        f"but returned {reprlib.repr(values)}."
    )


def _as_result(task: object, value: Any) -> Any:
    if isinstance(value, str):
        return Generation(text=value) if isinstance(task, GenerationTask) else value
    if isinstance(task, RewardTask) and hasattr(value, "__float__"):  # NumPy and torch too.
        return as_reward(value)
    return value
