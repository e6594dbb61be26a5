"""The sequences that decode on their own: one row each, in every step.

They are most of a batch for most of the time, so their state lies in arrays that one step advances
as a whole. A lane writes to pages of its own, outside the prefix tree. It therefore needs no
knowledge of its newest token, and can be scheduled while the device is still drawing that token.
"""

from collections.abc import Mapping

import numpy as np

from scaffold.workers.engine.scheduling.batch import Batch, Span
from scaffold.workers.engine.scheduling.prefix_tree import PAGE, Cursor, PrefixTree
from scaffold.workers.engine.scheduling.sequence import LogitRow, Sequence


class Lanes:
    """Serves one set of sequences. When the set changes, make another."""

    def __init__(self, members: Mapping[Sequence, Cursor], steps_left: int = 0) -> None:
        self.members = members
        self.steps_left = steps_left  # Until the first of them has all the tokens that it may have.
        self.reads = [LogitRow(sequence, row) for row, sequence in enumerate(members)]
        self._cursors = list(members.values())
        self._spans = [Span(row, row + 1, each.slots) for row, each in enumerate(self._cursors)]
        self._positions = np.array([len(each.slots) for each in self._cursors], np.int32)
        self._slot_mapping = np.array([each.next_slot for each in self._cursors], np.int32)

    @property
    def pages_needed(self) -> int:
        return int(np.count_nonzero(self._slot_mapping % PAGE == 0))

    def advance(self, tree: PrefixTree) -> Batch:
        """The lanes' next rows, without their tokens. The tree must have `pages_needed`."""
        for row in np.flatnonzero(self._slot_mapping % PAGE == 0).tolist():
            self._slot_mapping[row] = tree.lend_page(self._cursors[row]) * PAGE
        writes = self._slot_mapping.tolist()
        for cursor, slot in zip(self._cursors, writes, strict=True):
            cursor.slots.append(slot)
        rows = len(writes)
        batch = Batch([0] * rows, self._positions.tolist(), writes, self._spans, list(range(rows)))
        self._positions += 1
        self._slot_mapping += 1
        self.steps_left -= 1
        return batch
