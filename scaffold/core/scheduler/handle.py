"""The caller's view of one request. It works from any thread and any asyncio loop."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from scaffold.core.base.errors import ConfigError
from scaffold.core.base.loop import refuse_on_loop
from scaffold.core.contracts.request import Request, Settings
from scaffold.core.contracts.results import Usage, total_usage
from scaffold.core.contracts.tasks import Tag
from scaffold.core.trace.tree import Trace

if TYPE_CHECKING:
    from scaffold.core.identity.pins import Pin
    from scaffold.core.journal.checkpoints import Checkpoints
    from scaffold.core.journal.file import Journal
    from scaffold.core.scheduler.scheduler import Scheduler

NESTING_HINT = "In a controller use `yield from`; in a worker, `await llm.generate_async(prompt)`."

OnDone = Callable[["ScaffoldingResult"], None]


class Chunk(NamedTuple):
    """New text, thoughts included. `branch` is the task's index in each parallel yield above it."""

    text: str
    branch: tuple[int, ...]


class ScaffoldingResult:
    """The handle of a request. `ScaffoldingLlm` makes these; its underscored parts are for it."""

    __slots__ = (  # noqa: RUF023
        "request", "_scheduler", "_settings", "_key", "_recording", "_chunks", "_on_done",
        "_wakers", "_done", "_output", "_error", "_trace", "_collections", "_pin", "_context",
        "__weakref__",
    )  # fmt: skip

    def __init__(
        self,
        scheduler: "Scheduler",
        request: Request,
        settings: Settings,
        key: str,
        recording: "tuple[Journal, Checkpoints] | None",
        stream: bool,
        on_done: OnDone | None,
        pin: "Pin | None",
    ) -> None:
        self._pin = pin
        self.request = request
        self._scheduler = scheduler
        self._settings = settings
        self._key = key
        self._recording = recording
        self._context = copy_context()  # The caller's, since a handle is made where it calls.
        self._chunks: list[Chunk] | None = [] if stream else None
        self._on_done = on_done
        self._wakers: list[Callable[[], object]] = []
        self._done = False
        self._output: Any = None
        self._error: BaseException | None = None
        self._trace: Trace | None = None
        self._collections: Mapping[str, Any] | None = None

    @property
    def done(self) -> bool:
        return self._done

    @property
    def error(self) -> BaseException | None:
        """Why the request failed, or None if it has not. Does not wait."""
        return self._error

    @property
    def output(self) -> Any:
        """What the controller returned. Waits, and raises the request's error."""
        return self.result()._output

    @property
    def text(self) -> str:
        """The output if it is a string, else its `.text`, else its `str`. None gives ""."""
        text = getattr(self.output, "text", self.output)
        return "" if text is None else str(text)

    @property
    def trace(self) -> Trace | None:
        """The tree of generators and tasks so far. None if the request has not been admitted."""
        return self._trace

    @property
    def usage(self) -> Usage:
        """The total of the tasks that have ended, failed and cancelled ones included."""
        return total_usage(self.usage_by_worker.values())

    @property
    def usage_by_worker(self) -> dict[Tag, Usage]:
        parts = defaultdict(list)
        for node in () if self._trace is None else self._trace.walk():
            if node.worker_tag is not None and node.usage.calls:
                parts[node.worker_tag].append(node.usage)
        return {tag: total_usage(usages) for tag, usages in parts.items()}

    @property
    def task_collections(self) -> Mapping[str, Any]:
        """The request's `TaskCollection`s by name, after `enable_output_task_collection()`."""
        return self._collections or {}

    def result(self, timeout: float | None = None) -> Self:
        """Wait, and return this handle or raise the request's error.

        After `timeout` seconds it raises `TimeoutError`, and the request goes on.
        """
        if not self._wait(timeout):
            raise TimeoutError(f"The request is still running after {timeout:g} s.")
        if self._error is not None:
            raise self._error
        return self

    async def aresult(self) -> Self:
        """Like `result`, without blocking. Cancelling the wait cancels the request."""
        await self._wait_async()
        return self.result()

    def cancel(self) -> None:
        """Stop the request, which then fails with `RequestCancelled`. Does not wait."""
        if not self._done:
            self._scheduler.loop.call_soon_threadsafe(self._scheduler.cancel, [self])

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[Chunk]:
        """Every chunk from the start, and then the request's error if it has one."""
        chunks, seen = self._streamed(), 0
        while self._wait(None, seen) and seen < len(chunks):
            yield chunks[seen]
            seen += 1
        self.result()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        chunks, seen = self._streamed(), 0
        while await self._wait_async(seen) and seen < len(chunks):
            yield chunks[seen]
            seen += 1
        self.result()

    def __repr__(self) -> str:
        if not self._done:
            state = "pending" if self._trace is None else "running"
        else:
            state = f"text={self.text!r}" if self._error is None else f"error={self._error!r}"
        return f"<ScaffoldingResult {state}>"

    def _repr_html_(self) -> str | None:
        return None if self._trace is None else self._trace._repr_html_(self.request.prompt)

    def _streamed(self) -> list[Chunk]:
        if self._chunks is None:
            raise ConfigError("To iterate over a result, use generate_async(prompt, stream=True).")
        return self._chunks

    # The loop changes the state and then calls the wakers; a waiter adds its waker and then reads
    # the state. In that order no change is missed, so there is no lock.

    def _is_ready(self, seen: int | None) -> bool:
        return self._done or (seen is not None and seen < len(self._streamed()))

    @contextmanager
    def _waking(self, waker: Callable[[], object], seen: int | None) -> Iterator[None]:
        def wake_if_ready() -> None:
            if self._is_ready(seen):
                with suppress(RuntimeError):  # The waiter's loop has closed.
                    waker()

        self._wakers.append(wake_if_ready)
        try:
            wake_if_ready()
            yield
        finally:
            self._wakers.remove(wake_if_ready)

    def _wait(self, timeout: float | None, seen: int | None = None) -> bool:
        """Wait for the end, or for more than `seen` chunks."""
        if self._is_ready(seen):
            return True
        refuse_on_loop("Waiting for a result", NESTING_HINT)
        event = threading.Event()
        with self._waking(event.set, seen):
            return event.wait(timeout)

    async def _wait_async(self, seen: int | None = None) -> bool:
        if self._is_ready(seen):
            return True
        event, loop = asyncio.Event(), asyncio.get_running_loop()
        try:
            with self._waking(lambda: loop.call_soon_threadsafe(event.set), seen):
                return await event.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _add_chunk(self, text: str, branch: tuple[int, ...]) -> None:
        self._streamed().append(Chunk(text, branch))
        self._wake()

    def _resolve(self, output: Any, error: BaseException | None) -> None:
        self._recording = None  # Or a kept result would keep the file locked.
        pin, self._pin = self._pin, None
        if pin is not None:
            pin.count(-1)  # Before a waiter wakes, whose changes would pass for the worker's own.
        self._output, self._error, self._done = output, error, True
        self._wake()
        if self._on_done is not None:
            on_done, self._on_done = self._on_done, None
            on_done(self)

    def _wake(self) -> None:
        for waker in self._wakers[:]:
            waker()
