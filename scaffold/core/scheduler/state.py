"""What is known of one request. Its run changes this on the loop, and its handle reads it."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scaffold.core.contracts.controller import AnyController
from scaffold.core.contracts.request import Request, Settings
from scaffold.core.contracts.task_collections import TaskCollection
from scaffold.core.contracts.tasks import Tag
from scaffold.core.contracts.worker import Worker
from scaffold.core.identity.pins import Pin
from scaffold.core.journal.replay import NO_REPLAY, Replay
from scaffold.core.scheduler.budget import Budget
from scaffold.core.scheduler.cost import Meter
from scaffold.core.trace.tree import Trace


class Chunk(NamedTuple):
    """New text, thoughts included. `branch` is the task's index in each parallel yield above it."""

    text: str
    branch: tuple[int, ...]


@dataclass(slots=True)
class Setup:
    """What all the requests of one `ScaffoldingLlm` share."""

    loop: asyncio.AbstractEventLoop
    controller: AnyController
    routes: Mapping[str, tuple[Tag, Worker]]  # By the tag's name.
    meter: Meter | None = None
    shows_collections: bool = False


@dataclass(slots=True, eq=False)
class RequestState:
    """Make one where the caller calls, so that it takes the caller's context variables.

    The loop changes the state and then calls the wakers. A waiter adds its waker and then reads
    the state. In that order no change is missed, so there is no lock.
    """

    setup: Setup
    request: Request
    settings: Settings
    key: str  # The name under which it draws its seeds and finds its records.
    chunks: list[Chunk] | None  # None unless it streams.
    open_replay: Callable[["RequestState", Trace], Replay] | None
    pin: Pin | None
    on_done: Callable[[], None] | None = None
    context: Context = field(default_factory=copy_context)

    # From its admission on.
    rank: int = 0
    trace: Trace | None = None
    budget: Budget | None = None
    replay: Replay = NO_REPLAY
    collections: dict[str, TaskCollection] = field(default_factory=dict)
    shows_collections: bool = False

    done: bool = False
    output: Any = None
    error: BaseException | None = None
    _wakers: list[Callable[[], object]] = field(default_factory=list)

    def add_chunk(self, text: str, branch: tuple[int, ...]) -> None:
        if self.chunks is not None:
            self.chunks.append(Chunk(text, branch))
            self._wake()

    def resolve(self, output: Any, error: BaseException | None) -> None:
        # Or a kept result would keep the journal locked, and its records in memory.
        self.open_replay, self.replay = None, NO_REPLAY
        pin, self.pin = self.pin, None
        if pin is not None:
            pin.count(-1)  # Before a waiter wakes, whose changes would pass for the worker's own.
        self.output, self.error, self.done = output, error, True
        self._wake()
        if self.on_done is not None:
            on_done, self.on_done = self.on_done, None
            on_done()

    def is_ready(self, seen: int | None) -> bool:
        """Whether it has ended, or has more than `seen` chunks."""
        return self.done or (seen is not None and seen < len(self.chunks or ()))

    def wait(self, timeout: float | None, seen: int | None = None) -> bool:
        event = threading.Event()
        with self._waking(event.set, seen):
            return event.wait(timeout)

    async def wait_async(self, seen: int | None = None) -> None:
        if not self.is_ready(seen):
            event, loop = asyncio.Event(), asyncio.get_running_loop()
            with self._waking(lambda: loop.call_soon_threadsafe(event.set), seen):
                await event.wait()

    @contextmanager
    def _waking(self, waker: Callable[[], object], seen: int | None) -> Iterator[None]:
        def wake_if_ready() -> None:
            if self.is_ready(seen):
                with suppress(RuntimeError):  # The waiter's loop has closed.
                    waker()

        self._wakers.append(wake_if_ready)
        try:
            wake_if_ready()
            yield
        finally:
            self._wakers.remove(wake_if_ready)

    def _wake(self) -> None:
        for waker in self._wakers[:]:
            waker()
