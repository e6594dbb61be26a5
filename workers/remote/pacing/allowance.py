"""Keeps the limits that the user gave. No I/O happens here, and no clock is read."""

import math
from collections import deque
from dataclasses import dataclass

_MINUTE = 60.0


@dataclass
class Charge:
    sent: float
    tokens: int


class Allowance:
    """Requests are evenly spaced, since hosts enforce a minute's limit second by second.

    Tokens are counted over the last minute. A request is charged a guess until its usage is known.
    """

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._interval = _MINUTE / requests_per_minute if requests_per_minute else 0.0
        self._most = tokens_per_minute
        self._next = -math.inf
        self._charges: deque[Charge] = deque()

    def ready_at(self, tokens: int) -> float:
        """A request that is larger than the limit waits until it has a minute to itself."""
        ready = self._next
        excess = sum(charge.tokens for charge in self._charges) + tokens - (self._most or math.inf)
        for charge in self._charges:
            if excess <= 0:
                break
            if charge.tokens:
                excess -= charge.tokens
                ready = max(ready, charge.sent + _MINUTE)
        return ready

    def send(self, now: float, tokens: int) -> Charge:
        self._next = now + self._interval
        charge = Charge(now, tokens)
        while self._charges and self._charges[0].sent + _MINUTE <= now:
            self._charges.popleft()
        if self._most:
            self._charges.append(charge)
        return charge
