"""Sends a step to the GPU in one copy, and replays it from a CUDA graph if it is small.

The step's tokens and plans travel as one table. A graph is the forward pass over a fixed number of
rows, which reads a table at a fixed address. So a step is padded to the next such bucket, its table
is copied there, and the graph is replayed. A step that fits no bucket runs eagerly.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scaffold.core.base.errors import describe
from scaffold.core.base.loop import logger
from scaffold.workers.engine.gpu.attention import TableKernel, TritonKernel, pack, sections
from scaffold.workers.engine.gpu.capture import Capture, Work, capturing
from scaffold.workers.engine.gpu.kernels import SECTIONS
from scaffold.workers.engine.model.attention import SoftmaxSettings
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.plan import ROOM, Planner
from scaffold.workers.engine.scheduling.batch import Batch, Span
from scaffold.workers.engine.scheduling.prefix_tree import DISCARD_SLOT, PAGE
from scaffold.workers.engine.scheduling.sequence import Unsupported

_FEWEST_KEYS = 512  # A text is not cut into blocks shorter than this.
_BRANCHINGS = 16  # A graph has room for as many more parts a row, from places where texts part.
_TOLERANCE = 0.02  # A replay runs the eager step's kernels, but some add up in no fixed order.

_warned: set[str] = set()  # Each update of the weights makes a new model, which fails alike.


class _Sizes(NamedTuple):
    """What a forward pass has to know of its table before the GPU reads it."""

    rows: int
    outputs: int
    parts: int  # The most of any plan, and likewise the blocks.
    blocks: int


class GraphedModel(PagedModel):
    """For a model on one device. The logits that it returns last until its next step."""

    buckets: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)

    def __init__(self, twin: Any) -> None:
        super().__init__(twin, TritonKernel)
        self.graphs: dict[int, Work] = {}
        self._kinds = sorted({(layer.window, layer.group) for layer in self.layers})
        self._table_planners = [Planner(window) for window, _ in self._kinds]
        # A graph holds bare addresses, which must stay valid if the user swaps a weight's data.
        self._weights = [weight.detach() for weight in twin.parameters()]

    def allocate(self, pages: int) -> None:
        """Every graph is captured now. Later, a capture could disturb the user's own GPU work."""
        self.graphs = {}  # They point into the old pools.
        super().allocate(pages)
        buckets = [rows for rows in self.buckets if rows <= pages * PAGE]
        if not buckets:
            return
        self._make_buffers(max(buckets), pages * PAGE)
        try:
            with capturing(self.device) as capture:
                # The largest first, so that the others fit into the memory that it frees.
                self.graphs = {rows: self._graph(rows, capture) for rows in reversed(buckets)}
        except Exception as error:
            self.buckets = ()
            if (name := type(self.twin).__name__) not in _warned:
                _warned.add(name)
                logger.warning("%s runs without CUDA graphs. %s", name, describe(error))

    def __call__(self, batch: Batch) -> Tensor:
        outputs = len(batch.outputs) or 1  # Some models cannot be asked for no logits at all.
        rows = min((rows for rows in self.graphs if rows >= len(batch.tokens)), default=0)
        table, sizes = self._table_of(_padded(batch, rows or len(batch.tokens), rows or outputs))
        if rows and sizes.parts <= _room(rows).parts and len(table) <= len(self._table):
            self._load(table)
            self._feed(self._table, batch)
            self.graphs[rows]()
            return self._logits[:outputs]
        table = table.to(self.device, non_blocking=True)
        self._feed(table, batch)
        return self._run(table, sizes)[:outputs]

    def _feed(self, table: Tensor, batch: Batch) -> None:
        if batch.fed is not None:
            table[self._inputs_start :][: len(batch.fed)] = batch.fed

    @property
    def _inputs_start(self) -> int:
        """Where a table's first section lies: the tokens, positions and outputs."""
        return 2 + len(SECTIONS) * len(self._kinds)

    def _table_of(self, batch: Batch) -> tuple[Tensor, _Sizes]:
        rows, longest = len(batch.tokens), max(batch.positions) + 1
        keys = max(_FEWEST_KEYS, -(-longest // _cuts(rows)))
        plans = [
            planner.plan(batch, self.kernel.tile(group)._replace(keys=keys))
            for planner, (_, group) in zip(self._table_planners, self._kinds, strict=True)
        ]
        arrays = [np.array(batch.tokens + batch.positions + batch.outputs, np.int32)]
        arrays += [section for plan in plans for section in sections(plan)]
        parts, blocks = (
            max(len(plan.rows) for plan in plans),
            max(len(plan.blocks) for plan in plans),
        )
        return pack(arrays, self.device), _Sizes(rows, len(batch.outputs), parts, blocks)

    def _run(self, table: Tensor, sizes: _Sizes) -> Tensor:
        kernels = {
            kind: TableKernel(table, 1 + len(SECTIONS) * nth, kind[0], sizes.parts, sizes.blocks)
            for nth, kind in enumerate(self._kinds)
        }
        start = self._inputs_start
        lengths = [sizes.rows, sizes.rows, sizes.outputs]
        inputs = table[start : start + sum(lengths)].long().split(lengths)
        return self._forward_with(
            [kernels[each.window, each.group] for each in self.layers], *inputs
        )

    def _forward_with(
        self, kernels: Sequence[TableKernel], tokens: Tensor, positions: Tensor, outputs: Tensor
    ) -> Tensor:
        """There is a kernel for each layer."""
        layers = zip(kernels, self.pools, strict=True)

        def attend(
            query: Tensor, key: Tensor, value: Tensor, window: int, softmax: SoftmaxSettings
        ) -> Tensor:
            kernel, pool = next(layers)
            return kernel(query, key, value, pool, softmax)

        return self.forward(tokens, positions, outputs, attend)

    def _make_buffers(self, rows: int, slots: int) -> None:
        # A plan lists about every slot in use, and a few numbers for each part.
        length = len(self._kinds) * (slots + ROOM * rows + 16 * _room(rows).parts)
        self._table = torch.zeros(length, dtype=torch.int32, device=self.device)
        logits = self(self._probe(1, 1))
        self._logits = logits.new_empty(rows, logits.shape[1])

    def _load(self, table: Tensor) -> None:
        self._table[: len(table)].copy_(table, non_blocking=True)

    def _graph(self, rows: int, capture: Capture) -> Work:
        """Capture one batch, and trust the graph only if it gets another right."""
        self._load(self._table_of(self._probe(rows, 1))[0])
        replay = capture(partial(self._run_fixed, rows))
        table, sizes = self._table_of(self._probe(rows, 2))
        self._load(table)
        replay()
        expected = self._run(table.to(self.device), sizes).float()
        if not (self._logits[:rows] - expected).norm() <= _TOLERANCE * expected.norm():
            raise Unsupported("Its graph gave other logits than its eager step.")
        return replay

    def _run_fixed(self, rows: int) -> None:
        self._logits[:rows].copy_(self._run(self._table, _room(rows)))

    def _probe(self, rows: int, length: int) -> Batch:
        """Texts of `length` tokens. They may use any slots, since the pool holds nothing yet."""
        known = self.twin.get_input_embeddings().weight.shape[0]
        batch = Batch(outputs=list(range(rows)), slot_mapping=list(range(PAGE, PAGE + rows)))
        batch.tokens = [(row + length) % known for row in range(rows)]
        batch.positions = [row % length for row in range(rows)]
        for row in range(0, rows, length):
            slots = array("i", batch.slot_mapping[row : row + length])
            batch.spans.append(Span(row, row + len(slots), slots))
        return batch


def _padded(batch: Batch, rows: int, outputs: int) -> Batch:
    """Rows of padding are in no span, so they attend to nothing."""
    extra = rows - len(batch.tokens)
    return replace(
        batch,
        tokens=batch.tokens + [0] * extra,
        positions=batch.positions + [0] * extra,
        slot_mapping=batch.slot_mapping + [DISCARD_SLOT] * extra,
        outputs=batch.outputs + [0] * (outputs - len(batch.outputs)),
    )


def _cuts(rows: int) -> int:
    """Few rows fill a GPU only if a long text is cut up. For many, the parts just cost memory."""
    return min(32, max(1, 2048 // rows))


def _room(rows: int) -> _Sizes:
    parts = rows * (_cuts(rows) + _BRANCHINGS)
    return _Sizes(rows, rows, parts, blocks=max(32, 2 * rows))
