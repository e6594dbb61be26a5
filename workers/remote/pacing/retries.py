"""When to try again, and when to give up. The openai package retries no broken stream."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from scaffold.workers.remote.errors import Transient

T = TypeVar("T")

LONGEST_WAIT = 120.0
_MOST_PACED = 30  # Beyond so many 429s, the task itself is likely to be too large.


class Retries:
    """The tries that one task has left."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed
        self._taken = self._paced = 0

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await attempt()
            except Transient as fault:
                await self.pause(fault)

    async def pause(self, fault: Transient) -> None:
        """Wait for the next try, or raise the fault if there is to be none."""
        if fault.wait is not None and fault.wait > LONGEST_WAIT:
            raise Transient(f"{fault} (it asks for a wait of {fault.wait:.0f} s)") from None
        backoff = 0.5 * 2 ** min(self._taken, 4) * random.uniform(0.75, 1)
        if fault.is_paced and self._allowed and self._paced < _MOST_PACED:
            self._paced += 1
        elif self._taken == self._allowed:
            raise fault
        else:
            self._taken += 1
        await asyncio.sleep(backoff if fault.wait is None else fault.wait)


class Deadline:
    """The time that one task has left."""

    def __init__(self, seconds: float | None) -> None:
        self._clock = asyncio.get_running_loop().time
        self._at = seconds and self._clock() + seconds
        self._timer: asyncio.Timeout | None = None

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        async with asyncio.timeout_at(self._at) as self._timer:
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within `enforced`, for a wait that is no part of the task's time."""
        if self._at is None or self._timer is None:
            yield
            return
        left = self._at - self._clock()
        self._timer.reschedule(None)
        yield
        self._at = self._clock() + left
        self._timer.reschedule(self._at)
