"""When to try again. The openai package's own retries end where a stream begins."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import TypeVar

from scaffold.workers.remote.errors import Transient

T = TypeVar("T")

LONGEST_WAIT = 120.0


class Retries:
    """The tries that one task has left."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed
        self._taken = 0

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
        if self._taken == self._allowed:
            raise fault
        backoff = 0.5 * 2 ** min(self._taken, 4) * random.uniform(0.75, 1)
        self._taken += 1
        await asyncio.sleep(backoff if fault.wait is None else fault.wait)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply asks us to wait."""
    value = headers.get("retry-after", "")
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif "GMT" in value:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        else:
            seconds = float(value)
    except ValueError:
        return None
    return seconds if seconds >= 0 else None
