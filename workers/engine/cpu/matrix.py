"""A weight as the C kernels read it: in panels, and in as few bytes as lose nothing.

native/linear.h describes the layout. An fp32 weight whose values all fit bf16, as those of a bf16
checkpoint do, is stored as bf16. A quantised one is stored as int8, with a scale for every 64
inputs of each output.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from scaffold.workers.engine.cpu import structs

_GROUP = 64
_CHUNK = 1 << 19  # Weights at a time, so that packing needs next to no memory of its own.
_CACHE_LINE = 64


class Kind(IntEnum):
    WIDE = 0
    HALVED = 1
    BYTES = 2


class Arena:
    """Hands out parts of one allocation. It takes memory only where it is written, and NumPy
    asks the system for huge pages, which a step that reads gigabytes gains from."""

    def __init__(self, size: int = 0) -> None:
        self._free = np.empty(size, np.uint8)

    def take(self, size: int) -> Tensor:
        if len(self._free) < size + _CACHE_LINE:
            self._free = np.empty(size + _CACHE_LINE, np.uint8)
        start = -self._free.ctypes.data % _CACHE_LINE
        taken, self._free = self._free[start : start + size], self._free[start + size :]
        return torch.from_numpy(taken)


class Matrix:
    """[outputs, inputs], for kernels whose panels have `columns` outputs."""

    def __init__(
        self, weight: Tensor, columns: int, *, quantised: bool = False, arena: Arena | None = None
    ) -> None:
        self.shape = weight.shape
        self._columns = columns
        self._chunk = max(1, _CHUNK // weight.shape[1] // columns)  # In panels.
        self._allocate(Kind.BYTES if quantised else _least_kind(weight), arena or Arena())
        self.fill(weight)

    @property
    def nbytes(self) -> int:
        return self._panels.nbytes

    def struct(self, bias: Tensor | None = None) -> structs.Matrix:
        """`bias` is in fp32."""
        (outputs, inputs), panels = self.shape, self._panels
        pointers = (panels.data_ptr(), structs.address(bias))
        return structs.Matrix(*pointers, self.kind, inputs, outputs, panels.shape[1])

    def fill(self, weight: Tensor) -> None:
        """Take new values. Those that bf16 cannot hold move a halved matrix to fp32."""
        if self.kind == Kind.HALVED and _least_kind(weight) == Kind.WIDE:
            self._allocate(Kind.WIDE, Arena())
        for panels, rows in zip(
            self._panels.split(self._chunk), weight.split(self._chunk * self._columns), strict=True
        ):
            extra = (0, self._padded - rows.shape[1], 0, -len(rows) % self._columns)
            rows = (pad(rows, extra) if any(extra) else rows).contiguous()
            rows = rows.view(len(panels), self._columns, -1)
            if self.kind == Kind.BYTES:
                pairs, scales = self._groups(panels)
                groups = rows.float().unflatten(2, (-1, _GROUP))
                steps = groups.abs().amax(3, keepdim=True).div_(127)
                bytes_ = (groups / steps.clamp(min=1e-37)).round_().to(torch.int8)
                pairs.copy_(bytes_.view(torch.int16))
                scales.copy_(steps)
            else:
                stored = torch.float32 if self.kind == Kind.WIDE else torch.bfloat16
                self._words(panels).copy_(rows.to(stored).view(torch.int32))

    def chunks(self) -> Iterator[Tensor]:
        """The weight again, some outputs at a time, in the dtype that holds its values exactly."""
        left = self.shape[0]
        for panels in self._panels.split(self._chunk):
            yield (rows := self._unpack(panels)[:left])
            left -= len(rows)

    def rows(self, outputs: Tensor) -> Tensor:
        panels, places = (outputs // self._columns).unique(return_inverse=True)
        return self._unpack(self._panels[panels])[places * self._columns + outputs % self._columns]

    def __deepcopy__(self, memo: Any) -> "Matrix":
        return self  # A model's twin shares its weights.

    def _allocate(self, kind: Kind, arena: Arena) -> None:
        step, size = {Kind.WIDE: (1, 4), Kind.HALVED: (2, 4), Kind.BYTES: (_GROUP, _GROUP + 4)}[
            kind
        ]
        count, steps = -(-self.shape[0] // self._columns), -(-self.shape[1] // step)
        self._panels = arena.take(count * steps * size * self._columns).view(count, -1)
        self.kind, self._padded = kind, steps * step

    def _unpack(self, panels: Tensor) -> Tensor:
        if self.kind == Kind.BYTES:
            pairs, scales = self._groups(panels)
            rows = _dense(pairs).view(torch.int8) * scales
        else:
            stored = torch.float32 if self.kind == Kind.WIDE else torch.bfloat16
            rows = _dense(self._words(panels)).view(stored)
        return rows.reshape(-1, self._padded)[:, : self.shape[1]]

    def _words(self, panels: Tensor) -> Tensor:
        """A view as [panel, column, step]."""
        return panels.view(torch.int32).view(len(panels), -1, self._columns).transpose(1, 2)

    def _groups(self, panels: Tensor) -> tuple[Tensor, Tensor]:
        """Views as [panel, column, group, pair of weights], and as [panel, column, group, 1]."""
        groups = panels.view(len(panels), self._padded // _GROUP, -1)
        weights, scales = groups.tensor_split([_GROUP * self._columns], 2)
        pairs = weights.view(torch.int16).unflatten(2, (-1, self._columns))
        return pairs.permute(0, 3, 1, 2), scales.view(torch.float32).transpose(1, 2)[..., None]


def _dense(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def _least_kind(weight: Tensor) -> Kind:
    if weight.dtype == torch.bfloat16:
        return Kind.HALVED
    chunks = weight.split(max(1, _CHUNK // weight.shape[1]))
    fits = all(torch.equal(rows.bfloat16().to(rows.dtype), rows) for rows in chunks)
    return Kind.HALVED if fits else Kind.WIDE
