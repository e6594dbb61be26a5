"""Blocking user code, kept off the loop."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import anyio.to_thread

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.tasks import CallTask
from scaffold.core.contracts.worker import Worker

T = TypeVar("T")

DEFAULT_THREADS = 64


def is_async(fn: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))


class Threads:
    """Runs functions on threads, which are daemons because the loop's thread is one.

    Nothing can stop a cancelled call. It is abandoned, and no longer counts towards `count`.
    """

    def __init__(self, count: int = DEFAULT_THREADS) -> None:
        self._limiter = anyio.CapacityLimiter(count)

    async def run(self, fn: Callable[..., T], *args: Any) -> T:
        return await anyio.to_thread.run_sync(
            fn, *args, abandon_on_cancel=True, limiter=self._limiter
        )

    async def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Like `run`, but what an async function returns is awaited, on the loop."""
        if is_async(fn):
            return await fn(*args)
        value = await self.run(fn, *args)
        return await value if inspect.isawaitable(value) else value


class CallWorker(Worker):
    """The built-in worker for `CallTask`."""

    async def start(self) -> None:
        self._threads = Threads()

    async def run_task(self, task: Any) -> Any:
        if not isinstance(task, CallTask):
            raise WorkerError(f"The 'call' worker runs CallTask only, not {type(task).__name__}.")
        return await self._threads.call(task.fn, *task.args)
