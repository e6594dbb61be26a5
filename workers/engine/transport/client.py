"""The loop's side of the engine: sends commands, and hands each event to whoever waits for it."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from scaffold.core.base.errors import WorkerError
from scaffold.core.base.loop import get_loop
from scaffold.core.contracts.partial import PartialGeneration, current_partial
from scaffold.workers.engine.messages import (
    Cancel,
    Command,
    EngineStats,
    Ready,
    Report,
    Submit,
    Update,
)

Listener = Callable[[Report | WorkerError], None]
"""Called on a link's thread. An error means that the engine is gone."""


class Link(Protocol):
    """A running engine. Making one blocks until it is ready."""

    ready: Ready

    def send(self, commands: list[Command]) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class _Waiter:
    items: asyncio.Queue[Any]
    partial: PartialGeneration


class Client:
    def __init__(self, connect: Callable[[Listener], Link]) -> None:
        self.stats = EngineStats()
        self.is_open = asyncio.Event()  # Commands wait here while the engine has no cache.
        self.is_open.set()
        self._loop = get_loop()
        self._ids = itertools.count()
        self._waiters: dict[int, _Waiter] = {}
        self._outbox: list[Command] = []
        self._gone: str | None = None
        self.link = connect(self._listen)

    async def ask(
        self, make: Callable[[int], Submit | Update], *, while_closed: bool = False
    ) -> AsyncGenerator[Any, None]:
        """Yield a command's tokens, if it streams, and then its result."""
        while not (while_closed or self.is_open.is_set()):
            await self.is_open.wait()
        if self._gone is not None:
            raise WorkerError(self._gone)
        id = next(self._ids)
        command = make(id)
        waiter = self._waiters[id] = _Waiter(
            asyncio.Queue(), current_partial.get() or PartialGeneration()
        )
        self._send(command)
        try:
            while id in self._waiters or not waiter.items.empty():
                item = await waiter.items.get()
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            if self._waiters.pop(id, None) is not None:
                self._send(Cancel(id))

    @property
    def is_idle(self) -> bool:
        return not self._waiters

    def fail_all(self, reason: str) -> None:
        self._gone = self._gone or reason
        self.stats = replace(self.stats, running=0, waiting=0, held_pages=0, alive=False)
        while self._waiters:
            self._waiters.popitem()[1].items.put_nowait(WorkerError(self._gone))

    def _send(self, command: Command) -> None:
        if not self._outbox:  # Later, so that tasks yielded together start in the same step.
            self._loop.call_soon(self._flush)
        self._outbox.append(command)

    def _flush(self) -> None:
        commands, self._outbox = self._outbox, []
        self.link.send(commands)

    def _listen(self, news: Report | WorkerError) -> None:
        if isinstance(news, WorkerError):
            self._loop.call_soon_threadsafe(self.fail_all, str(news))
        else:
            self._loop.call_soon_threadsafe(self._deliver, news)

    def _deliver(self, report: Report) -> None:
        if self._gone is None and report.stats is not None:
            self.stats = report.stats
        for id, count in report.counts.items():
            if id in self._waiters:
                self._waiters[id].partial.completion_tokens = count
        for event in report.events:
            waiter = self._waiters.get(event.id)
            if waiter is None:
                continue
            if event.partial is not None:
                for name in PartialGeneration.__slots__:
                    setattr(waiter.partial, name, getattr(event.partial, name))
            for token in event.tokens:
                waiter.items.put_nowait(token)
            if event.outcome is not None:
                del self._waiters[event.id]
                waiter.items.put_nowait(event.outcome)
