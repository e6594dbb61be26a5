"""Ends the calls of a rerun in the order in which they ended before.

Order decides races, budgets, and which samples an early stop never needs. So recorded calls go one
at a time, lowest record first, and each only when the controllers have reacted to the last. Calls
without a record are held until no recorded one is waiting. By then a finished vote has cancelled
them, and they have cost nothing.

Whatever moves a request on has a record and so a turn: a result, a `CallTask`'s failure, a refusal
by the budget, and the end of a cancelled call, whose refund decides who generates next.
"""

import asyncio
import heapq
import itertools
import math
import sys

SEARCHING = sys.maxsize  # The turn at which a call looks for a record at another path.
UNRECORDED = math.inf


class Turns:
    def __init__(self) -> None:
        self._awaited: set[object] = set()  # No turn is given until these have queued or ended.
        self._waiting: dict[object, asyncio.Future[None]] = {}
        self._queue: list[tuple[float, int, object]] = []
        self._arrivals = itertools.count()

    def expect(self, call: object) -> None:
        """A call has been launched, and will soon queue or end."""
        self._awaited.add(call)

    def queue(self, call: object, order: float) -> asyncio.Future[None]:
        """The future is done when it is the call's turn, which lasts until the call leaves."""
        turn = self._waiting[call] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queue, (order, next(self._arrivals), call))
        self._awaited.discard(call)
        self.advance()
        return turn

    def withdraw(self, call: object) -> None:
        """A call has been cancelled. It will soon end, or queue for the turn of its refund."""
        if self._waiting.pop(call, None) is not None:
            self._awaited.add(call)

    def leave(self, call: object) -> None:
        self._waiting.pop(call, None)
        self._awaited.discard(call)

    def advance(self) -> None:
        while self._queue and not self._awaited:
            order, _, call = heapq.heappop(self._queue)
            turn = self._waiting.pop(call, None)
            if turn is not None and not turn.done():
                turn.set_result(None)
                if order != UNRECORDED:
                    self._awaited.add(call)
