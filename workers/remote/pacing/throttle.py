"""Finds the rate that a server allows from its 429s. No I/O happens here, and no clock is read.

Requests go unchecked until the first 429. Then all of them pause, and resume evenly spaced. The
time from one pause to the next is a round. A round starts near the mean rate of the round before,
and speeds up within seconds. But it stays a tenth below the rate at which that round was refused,
and passes that rate only after about 20 seconds, since every 429 costs a pause.

A server that refuses a burst answers each of its requests with a 429. Only the first ends the
round. The others still correct its count, so the rate is worked out anew for each request.
"""

import math
from dataclasses import dataclass

_CUT = 0.9
_ABOVE_MEAN = 1.5  # A round's mean rate includes its pause, so the limit is higher.
_IDLE_SECONDS = 5.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 8.0


@dataclass
class Round:
    """`taken` counts the requests that were not refused, and `end` is when the pause ends."""

    start: float
    taken: int = 0
    end: float = math.inf
    last_rate: float = math.inf


class Throttle:
    def __init__(self) -> None:
        self.paused_until = self._next = -math.inf
        self._round = Round(-math.inf)
        self._ended: list[Round] = []  # The last round, after the last that got anything through.
        self._backoff = _FIRST_BACKOFF

    def ready_at(self) -> float:
        return max(self._next, self.paused_until)

    def send(self, now: float) -> Round:
        """Count a request. If the server refuses it, give the result to `refuse`."""
        due = self.ready_at()
        if now - due > _IDLE_SECONDS:  # Idle time says nothing about the limit.
            self._round.start, self._round.taken = now, 0
        interval = 1 / self._rate(now)
        self._next = max(due, now - interval / 2) + interval  # A late timer loses no time.
        self._round.taken += 1
        return self._round

    def refuse(self, sent_in: Round, now: float, wait: float | None) -> None:
        """Take a 429, with the seconds that it asks us to wait."""
        sent_in.taken -= 1
        if sent_in is self._round:
            is_again = bool(self._ended) and (sent_in.taken <= 0 or now - sent_in.start < 0.1)
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF) if is_again else _FIRST_BACKOFF
            # Hosts round a wait down, and some count the requests that they refuse.
            wait = self._backoff if wait is None else max(wait, self._backoff / 2)
            sent_in.last_rate, sent_in.end = self._rate(now), now + wait
            self._ended = [*self._fruitful()[-1:], sent_in]
            self._round = Round(sent_in.end)
        self.paused_until = max(self.paused_until, now + (wait or 0))

    def _fruitful(self) -> list[Round]:
        """If a round got nothing through, the pause was too short, and the rate is not at fault."""
        return [each for each in self._ended if each.taken > 0]

    def _rate(self, now: float) -> float:
        """Requests a second."""
        if not self._ended:
            return math.inf
        seconds = max(0.0, now - self.paused_until)
        growth: float = 2 ** min((seconds / 4) ** 2, 60)
        if not (rounds := self._fruitful()):
            return growth * (1 + 10 * seconds)
        last = rounds[-1]
        length = self._ended[-1].end - last.start
        if last.last_rate == math.inf:  # Its burst may have been a whole second's share.
            return growth * last.taken / max(length, 1)
        ceiling = last.last_rate * (_CUT + (seconds / 40) ** 3)
        return min(growth * _ABOVE_MEAN * last.taken / length, ceiling)
