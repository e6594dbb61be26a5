"""One queue for all of a worker's requests, which keeps the user's limits and the server's."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.partial import estimated_prompt
from scaffold.core.contracts.results import Usage
from scaffold.core.contracts.tasks import GenerationTask, Task
from scaffold.workers.remote.errors import Transient
from scaffold.workers.remote.pacing.allowance import Allowance
from scaffold.workers.remote.pacing.retries import LONGEST_WAIT, Deadline
from scaffold.workers.remote.pacing.throttle import Throttle

logger = logging.getLogger("scaffold")

# How long a server may refuse everything before that is taken for an outage, not for a rate limit.
# The first outlasts a limit by the minute. The second is for a server that has taken nothing yet.
_PATIENCE, _FIRST_PATIENCE = 70.0, 5.0
_REFUSAL_SECONDS = 0.4  # A request that has been out for longer was probably taken.


@dataclass(eq=False)
class Ticket:
    """One request. Its sender sets `used`, if the server has said what the request used."""

    sent: float
    is_taken: bool = False
    used: Usage | None = None


class Pacer:
    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._allowance = Allowance(requests_per_minute, tokens_per_minute)
        self._counts_tokens = tokens_per_minute is not None
        self._throttle = Throttle()
        self._clock = asyncio.get_running_loop().time
        self._queue = asyncio.Lock()
        self._changed = asyncio.Event()
        self._in_flight: set[Ticket] = set()
        self._usual_answer = 1024.0
        self._has_served = self._is_out = self._has_warned = False
        self._refused_since: float | None = None

    @asynccontextmanager
    async def request(self, task: Task[Any], deadline: Deadline) -> AsyncIterator[Ticket]:
        """Wait for the task's turn, and learn from how its request ends."""
        guess = self._guess(task) if self._counts_tokens else 0
        with deadline.suspended():
            await self._turn(guess)
        charge = self._allowance.send(self._clock(), guess)
        sent_in = self._throttle.send(self._clock())
        self._in_flight.add(ticket := Ticket(self._clock()))
        try:
            yield ticket
        except WorkerError as fault:
            self._in_flight.discard(ticket)
            if not ticket.is_taken:
                charge.tokens = 0
            if isinstance(fault, Transient) and fault.status == 429 and self._is_rate_limit(fault):
                self._throttle.refuse(sent_in, self._clock(), fault.wait)
                fault.wait = max(0.0, self._throttle.paused_until - self._clock())
                fault.is_paced = self._is_serving()
            raise
        finally:
            self._in_flight.discard(ticket)
            if (used := ticket.used) is not None:
                charge.tokens = used.prompt_tokens + used.completion_tokens
                if used.completion_tokens:
                    self._usual_answer += (used.completion_tokens - self._usual_answer) / 8
            self._changed.set()

    def taken(self, ticket: Ticket) -> None:
        """The server has begun to answer."""
        ticket.is_taken = self._has_served = True
        self._refused_since, self._is_out = None, False

    async def _turn(self, tokens: int) -> None:
        async with self._queue:
            while (ready := self._ready_at(tokens)) > self._clock():
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(ready):
                        await self._changed.wait()

    def _ready_at(self, tokens: int) -> float:
        return max(self._allowance.ready_at(tokens), self._throttle.ready_at())

    def _is_serving(self) -> bool:
        """Whether the server has taken any request, though it may not have answered yet."""
        long_ago = self._clock() - _REFUSAL_SECONDS
        return self._has_served or any(ticket.sent < long_ago for ticket in self._in_flight)

    def _is_rate_limit(self, fault: Transient) -> bool:
        if self._is_out or (fault.wait or 0) > LONGEST_WAIT:
            return False
        if self._refused_since is None:
            self._refused_since = self._clock() + (fault.wait or 0)
        patience = _PATIENCE if self._is_serving() else _FIRST_PATIENCE
        if self._clock() - self._refused_since > patience:
            # In single file, the waiting tasks would take hours to fail.
            self._throttle, self._is_out = Throttle(), True
            return False
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Slowing down, since %s", fault)
        return True

    def _guess(self, task: Task[Any]) -> int:
        prompt = estimated_prompt(task)
        if not isinstance(task, GenerationTask):
            return prompt
        return prompt + (task.max_tokens or round(self._usual_answer))
