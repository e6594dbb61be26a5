"""Cuts a batch's attention into blocks, so that keys which texts share are read once.

A block is some rows against a run of keys. Rows of different texts share a block for as long as
the texts have the same past. Each block gives a partial result for each of its rows, with the
log-sum-exp of the scores, and a row's parts merge exactly by those weights. Every kernel, plain
or tuned, works from this one plan.

From one decode step to the next, only each row's last block changes: it gains one key. So a plan
leaves room after those blocks, and a `Planner` advances it in place for as long as that lasts.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scaffold.workers.engine.scheduling.batch import Batch, Span
from scaffold.workers.engine.scheduling.prefix_tree import ZERO_SLOT

Ints = NDArray[np.int32]

# Fewer shared keys than this are cheaper to read again than to merge.
_WORTH_SHARING = 24
ROOM = 32  # The steps for which a plan can be advanced.


class Tile(NamedTuple):
    """The largest block that a kernel wants."""

    rows: int
    keys: int


@dataclass(frozen=True)
class Plan:
    positions: Ints  # Of each row. A row sees the keys at and before its position.
    slot_mapping: Ints  # The slot for each row's key and value.
    window: int  # A row sees only this many of them, if it is not 0.
    # For each block: first part, parts, first key, keys, and the first key's position.
    blocks: Ints
    rows: Ints  # The row of each part.
    keys: Ints  # The slot of each key.
    parts: Ints  # Row r is merged from parts[bounds[r]:bounds[r + 1]].
    bounds: Ints


class Planner:
    """Plans one kind of layer, step after step. A plan lasts until the next is asked for."""

    _plan: Plan
    _last_blocks: NDArray[np.intp]  # Of each row.

    def __init__(self, window: int) -> None:
        self._window = window
        self._spans: list[Span] | None = None
        self._room = 0

    def plan(self, batch: Batch, tile: Tile) -> Plan:
        rows = len(batch.spans)
        follows = (
            self._room
            and batch.spans is self._spans
            and len(batch.positions) == len(self._plan.positions)
            and batch.positions[0] == self._plan.positions[0] + 1
        )
        if follows:
            plan, last = self._plan, self._last_blocks
            plan.positions[:rows] += 1
            plan.slot_mapping[:] = batch.slot_mapping
            plan.keys[plan.blocks[last, 2] + plan.blocks[last, 3]] = plan.slot_mapping[:rows]
            plan.blocks[last, 3] += 1
            self._room -= 1
        else:
            decodes = rows == batch.spans[-1].end_row
            self._spans, self._room = batch.spans, ROOM if decodes else 0
            self._plan = plan = make_plan(batch, self._window, tile, self._room)
            last_parts = plan.parts[plan.bounds[1 : rows + 1] - 1]
            self._last_blocks = np.searchsorted(plan.blocks[:, 0], last_parts)
        return plan


def make_plan(batch: Batch, window: int, tile: Tile, room: int = 0) -> Plan:
    """`room` is the number of unused keys that follow each row's own."""
    positions = batch.positions
    blocks: list[tuple[int, int, int, int, int]] = []
    rows: list[int] = []
    keys, unused = array("i"), array("i", [ZERO_SLOT] * room)
    for spans, start, end in _segments(batch.spans):
        row, end_row, slots = spans[0]
        if len(spans) == end_row - row == 1:  # Most are one row's own keys, so this is kept short.
            start = max(start, positions[row] - window + 1) if window else start
            for first in range(start, end, tile.keys):
                count = min(tile.keys, end - first)
                blocks.append((len(rows), 1, len(keys) + first - start, count, first))
                rows.append(row)
            keys += slots[start:end]
            keys += unused
            continue
        seeing = [
            row
            for span in spans
            for row in range(span.first_row, span.end_row)
            if positions[row] >= start and (not window or positions[row] - window < end - 1)
        ]
        if not seeing:
            continue
        if window:
            start = max(start, min(positions[row] for row in seeing) - window + 1)
        offset = len(keys) - start
        keys += slots[start:end]
        for index in range(0, len(seeing), tile.rows):
            group = seeing[index : index + tile.rows]
            places = [positions[row] for row in group]
            low = max(start, min(places) - window + 1) if window else start
            high = min(end, max(places) + 1)
            for first in range(low, high, tile.keys):
                count = min(tile.keys, high - first)
                blocks.append((len(rows), len(group), offset + first, count, first))
                rows += group

    part_rows = np.array(rows, np.int32)
    bounds = np.zeros(len(positions) + 1, np.int32)
    np.cumsum(np.bincount(part_rows, minlength=len(positions)), out=bounds[1:])
    return Plan(
        positions=np.array(positions, np.int32),
        slot_mapping=np.array(batch.slot_mapping, np.int32),
        window=window,
        blocks=np.array(blocks, np.int32),
        rows=part_rows,
        keys=np.frombuffer(keys, np.int32),
        parts=np.argsort(part_rows, kind="stable").astype(np.int32),
        bounds=bounds,
    )


def _segments(spans: list[Span]) -> Iterator[tuple[list[Span], int, int]]:
    """Yield (texts, start, end) such that the texts have the same slots from start to end."""
    stack = [(spans, 0)]
    while stack:
        group, start = stack.pop()
        if len(group) == 1:
            yield group, start, len(group[0].slots)
            continue
        end = _shared_length(group)
        branches: dict[int, list[Span]] = {}
        ended = []
        for span in group:
            if len(span.slots) == end:
                ended.append(span)
            else:
                branches.setdefault(span.slots[end], []).append(span)
        if end - start >= _WORTH_SHARING:
            yield group, start, end
            start = end
        elif ended:
            yield ended, start, end
        stack += [(branch, start) for branch in branches.values()]


def _shared_length(group: list[Span]) -> int:
    """A slot stands for its token's whole past, so two texts that differ never agree again."""
    first = group[0].slots
    length = len(first)
    for _, _, other in group[1:]:
        length = min(length, len(other))
        if length and other[length - 1] != first[length - 1]:
            length = _first_difference(first, other, length)
    return length


def _first_difference(one: "array[int]", other: "array[int]", length: int) -> int:
    return bisect_left(range(length), True, key=lambda index: one[index] != other[index])
