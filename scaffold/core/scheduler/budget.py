"""A request's token budget: reserve before generating, refund after.

Waiting tasks are served lowest path first, so that a tight budget finishes some branches instead
of starting all of them. For the same reason, a later step of a branch leaves enough for one more
step of each running task ahead of it.
"""

import heapq
from collections.abc import Callable

from scaffold.core.contracts.request import TreePath


class Budget:
    def __init__(self, tokens: int) -> None:
        self._free = tokens
        self._reserved: dict[TreePath, int] = {}
        self._queue: list[TreePath] = []
        self._waiting: dict[TreePath, tuple[int | None, Callable[[int], None]]] = {}

    def ask(self, path: TreePath, wanted: int | None, granted: Callable[[int], None]) -> None:
        """Queue a task that wants so many tokens, or with None all that are left."""
        self._waiting[path] = (wanted, granted)
        heapq.heappush(self._queue, path)

    def settle(self, path: TreePath, used: int) -> None:
        """End a task's wait or its reservation, and charge what it used."""
        self._waiting.pop(path, None)
        self._free += self._reserved.pop(path, 0) - used

    def grant(self) -> None:
        """Serve the tasks whose turn it is. A grant of zero means that the budget is spent."""
        while self._queue:
            path = self._queue[0]
            if path in self._waiting:
                wanted, granted = self._waiting[path]
                if self._reserved and not self._fits(path, wanted):
                    return
                tokens = max(0, self._free if wanted is None else min(wanted, self._free))
                if tokens:
                    self._free -= tokens
                    self._reserved[path] = tokens
                del self._waiting[path]
                granted(tokens)
            heapq.heappop(self._queue)

    def _fits(self, path: TreePath, wanted: int | None) -> bool:
        if wanted is None:
            return False  # "All that is left" is known only once the refunds are in.
        if any(path[2::2]):
            wanted += sum(tokens for other, tokens in self._reserved.items() if other < path)
        return wanted <= self._free
