"""Who waits, who may start, and how much a step may hold. Batching modes differ in nothing else.

Sequences start in the order of their arrival, which keeps the samples of a prompt together. There
is one exception. The sequences of one prompt are a *group*, and a group that is at most half the
size of the one with the most seats may go first, until the two have equal shares. If there is no
room, the large group's newest sequence gives way. Groups of like size never displace each other.

When memory runs out, the limits are halved. They come back when the engine is idle, and also after
a calm spell, since a long run is never idle. That spell doubles after each quick relapse, so a
batch that never fits costs ever less.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from scaffold.workers.engine.scheduling.sequence import Sequence

Batching = Literal["continuous", "static", "none"]

_CALM_STEPS = 256


@dataclass(eq=False, slots=True)
class _Group:
    size: int = 0  # The most sequences that it has had at once.
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    running: dict[Sequence, None] = field(default_factory=dict)  # Oldest first.


class Claim(NamedTuple):
    """A waiting sequence that may go first, and the running one that would give way to it."""

    newcomer: Sequence
    victim: Sequence


class Admission:
    def __init__(self, batching: Batching, max_batch_size: int, max_chunk: int = 512) -> None:
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._most = (1 if batching == "none" else max_batch_size, max_chunk)
        self.limit, self.chunk = self._most  # Sequences that run, and prefilled tokens a step.
        self._static = batching == "static"
        self._is_fair = batching == "continuous"
        self._groups: dict[int, _Group] = {}
        self._seated: dict[_Group, None] = {}  # Those with a running sequence.
        self._queues: dict[int, OrderedDict[_Group, None]] = {}  # With a waiting one, by size.
        self._seats = 0
        self._calm, self._patience = 0, _CALM_STEPS

    def add(self, sequence: Sequence) -> None:
        group = self._groups.get(sequence.group) or _Group()
        self._unlist(group)
        self.waiting[sequence] = group.waiting[sequence] = None
        group.size = max(group.size, len(group.waiting) + len(group.running))
        self._groups[sequence.group] = group
        self._list(group)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that runs or waits."""
        group = self._leave(sequence)
        if not group.waiting and not group.running:
            del self._groups[sequence.group]

    def put_back(self, newest_first: Iterable[Sequence]) -> None:
        """Move sequences that run or wait to the head of the queue."""
        for sequence in newest_first:
            group = self._leave(sequence)
            for queue in (self.waiting, group.waiting):
                queue[sequence] = None
                queue.move_to_end(sequence, last=False)
            self._list(group)

    def next(self, running: int) -> Sequence | None:
        """The sequence that may start now, if any. Call `admit` if it does."""
        if not running:
            self._seats = min(len(self.waiting), self.limit)
        if not self.waiting or running >= self.limit or (self._static and not self._seats):
            return None
        claim = self.claim()
        return next(iter(self.waiting)) if claim is None else claim.newcomer

    def admit(self, sequence: Sequence) -> None:
        group = self._leave(sequence)
        group.running[sequence] = self._seated[group] = None
        self._seats -= 1

    def claim(self) -> Claim | None:
        if not (self._is_fair and self._queues and self._seated):
            return None
        large = max(self._seated, key=lambda group: len(group.running))
        for size in sorted(size for size in self._queues if 2 * size <= large.size):
            for group in self._queues[size]:
                if len(group.running) + 2 > len(large.running):
                    if not group.running:
                        return None  # The large group is down to its last seat.
                    continue
                return Claim(next(iter(group.waiting)), next(reversed(large.running)))
        return None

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

    def _leave(self, sequence: Sequence) -> _Group:
        group = self._groups[sequence.group]
        if sequence in group.running:
            del group.running[sequence]
            if not group.running:
                del self._seated[group]
        else:
            if len(group.waiting) == 1:
                self._unlist(group)
            del self.waiting[sequence], group.waiting[sequence]
        return group

    def _list(self, group: _Group) -> None:
        self._queues.setdefault(group.size, OrderedDict())[group] = None

    def _unlist(self, group: _Group) -> None:
        if group.waiting:
            del self._queues[group.size][group]
            if not self._queues[group.size]:
                del self._queues[group.size]
