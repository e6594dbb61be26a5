"""Who waits, who may start, and how much a step may hold. Batching modes differ in nothing else.

When memory runs out, the limits are halved. They come back when the engine is idle, and also after
a calm spell, since a long run is never idle. That spell doubles after each quick relapse, so a
batch that never fits costs ever less.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Literal

from scaffold.workers.engine.scheduling.sequence import Sequence

Batching = Literal["continuous", "static", "none"]

_CALM_STEPS = 256


class Admission:
    def __init__(self, batching: Batching, max_batch_size: int, max_chunk: int = 512) -> None:
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._most = (1 if batching == "none" else max_batch_size, max_chunk)
        self.limit, self.chunk = self._most  # Sequences that run, and prefilled tokens a step.
        self._static = batching == "static"
        self._seats = 0
        self._calm, self._patience = 0, _CALM_STEPS

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def put_back(self, newest_first: Iterable[Sequence]) -> None:
        for sequence in newest_first:
            self.waiting[sequence] = None
            self.waiting.move_to_end(sequence, last=False)

    def next(self, running: int) -> Sequence | None:
        """The sequence that may start now, if any. Call `admit` if it does."""
        if not running:
            self._seats = min(len(self.waiting), self.limit)
        if not self.waiting or running >= self.limit or (self._static and not self._seats):
            return None
        return next(iter(self.waiting))

    def admit(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self._seats -= 1

    def halve_batch(self, running: int) -> None:
        self.limit, self._calm = max(1, running // 2), 0

    def halve_chunk(self, rows: int) -> None:
        self.chunk, self._calm = max(1, min(self.chunk, rows) // 2), 0

    def count_step(self) -> None:
        self._calm += 1
        if (self.limit, self.chunk) == self._most:
            if self._calm >= _CALM_STEPS:
                self._patience = _CALM_STEPS
        elif self._calm >= self._patience:
            self._calm, self._patience = 0, 2 * self._patience
            self.relax()

    def relax(self) -> None:
        self.limit, self.chunk = self._most
