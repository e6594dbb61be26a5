"""Tells a replica that hangs from one that thinks.

The silence of one task proves nothing, since a reasoning model may say nothing for minutes. But
its server still answers other requests. So a replica hangs only if it shows no sign of life at all
while another replica does. If none does, the fault is nearer to us, and the tasks keep waiting.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.worker import Worker

PATIENCE = 30.0  # Seconds.


class Hung(WorkerError):
    """The replica showed no sign of life. It may be only busy, so the task may come back to it."""


class HangWatch:
    """Watches one of a pool's workers while anything waits for it. Used on the loop only."""

    def __init__(self, worker: Worker, pooled: Sequence[Worker]) -> None:
        self.has_hung = False
        self._worker = worker
        self._pooled = pooled
        self._waits: set[asyncio.Timeout] = set()
        self._watching: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Cancel the block and raise `Hung` if the worker hangs meanwhile."""
        if self._running() is None:
            self._waits = set()
            self._watching = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            if wait.expired():
                raise Hung(f"The server has answered nothing for {PATIENCE:g} s.") from None
            raise

    async def stop(self) -> None:
        if watching := self._running():
            watching.cancel()
            await asyncio.wait([watching])

    def _running(self) -> asyncio.Task[None] | None:
        task = self._watching  # A forked child has a new loop, and its parent's task.
        is_ours = task and not task.done() and task.get_loop() is asyncio.get_running_loop()
        return task if is_ours else None

    async def _watch(self) -> None:
        while self._waits:
            await asyncio.sleep(PATIENCE / 2)
            if self._waits and await self._is_hanging():
                self.has_hung = True
                while self._waits:
                    self._waits.pop().reschedule(0)

    async def _is_hanging(self) -> bool:
        if await self._worker._shows_life(PATIENCE):
            return False
        others = [each._shows_life(PATIENCE) for each in self._pooled if each is not self._worker]
        return any(await asyncio.gather(*others))


def can_hang(worker: Worker) -> bool:
    """Whether it has a way to find that out."""
    return type(worker)._shows_life is not Worker._shows_life
