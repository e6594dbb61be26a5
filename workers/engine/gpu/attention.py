"""The host's side of the Triton kernels: the table that they read, and their launches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from scaffold.workers.engine.gpu import kernels
from scaffold.workers.engine.model.attention import Scoring
from scaffold.workers.engine.model.plan import Ints, Plan, Tile
from scaffold.workers.engine.scheduling.sequence import Unsupported

# The least heights at which tensor cores work: one warp's product, and a Hopper warp group's.
_SHORT, _TALL = 16, 64
_PROGRAMS = 2048  # Enough to fill any GPU. Beyond them, a program takes several blocks.
_MERGED_HEADS = 4
_NO_WINDOW = 2**31 - 1


def sections(plan: Plan) -> list[Ints]:
    return [getattr(plan, name).ravel() for name in kernels.SECTIONS]


def pack(arrays: Sequence[Ints], device: torch.device) -> Tensor:
    """A table on the host: where each section starts, where the last ends, and the sections.

    For a GPU it is pinned, so that its copy does not wait. torch's allocator keeps pinned memory
    from being used again until that copy is done.
    """
    starts = np.cumsum([len(arrays) + 1, *map(len, arrays)], dtype=np.int32)
    table = torch.empty(
        starts[-1], dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
    )
    np.concatenate([starts, *arrays], out=table.numpy())
    return table


@dataclass
class TableKernel:
    """Attends by whichever plan the table holds from section `first`, if it has at most `parts`."""

    table: Tensor
    first: int
    window: int
    parts: int
    blocks: int  # How many to expect. Any number is served.

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, pool: Tensor, scoring: Scoring
    ) -> Tensor:
        (rows, heads, key_size), (_, key_heads, value_size) = query.shape, value.shape
        sinks = scoring.sinks
        if sinks is not None and sinks.shape != (heads,):  # It would be read out of bounds.
            raise Unsupported("its attention sinks are not one for each head")
        # Most models' are contiguous already. Strides as arguments would compile more variants.
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        partials = query.new_empty(self.parts, heads, value_size, dtype=torch.float32)
        lses = query.new_empty(self.parts, heads, dtype=torch.float32)
        output = query.new_empty(rows, heads, value_size)

        plan, group = (self.table, self.first), heads // key_heads
        key_pad, value_pad = (max(16, next_power_of_2(size)) for size in (key_size, value_size))
        values = {"VALUE": value_size, "VALUE_PAD": value_pad}
        shape = {"KEY_HEADS": key_heads, "KEY": key_size, "KEY_PAD": key_pad, **values}
        with torch.cuda.device_of(query):  # Triton launches on the current device.
            kernels.store[rows, key_heads](*plan, key, value, pool, **shape, num_warps=1)
            for above, height in ((_SHORT, _tallest(group)), (0, _SHORT)):
                kernels.attend[min(self.blocks, cdiv(_PROGRAMS, key_heads)), key_heads](
                    *plan,
                    query,
                    pool,
                    partials,
                    lses,
                    float(scoring.scale),
                    self.window or _NO_WINDOW,
                    SOFTCAP=float(scoring.softcap),
                    GROUP=group,
                    ABOVE=above,
                    HEIGHT=height,
                    **shape,
                    **_tuning(height, key_pad + value_pad, pool.dtype),
                )
            kernels.merge[rows, cdiv(heads, _MERGED_HEADS)](
                *plan, partials, lses, sinks, output, HEADS=heads, STEP=_MERGED_HEADS, **values
            )
        return output


class TritonKernel(TableKernel):
    """The `Kernel` for one plan, with a table of its own."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        table = pack(sections(plan), device).to(device, non_blocking=True)
        super().__init__(table, 0, plan.window, len(plan.rows), len(plan.blocks))

    @staticmethod
    def tile(group: int) -> Tile:
        return Tile(rows=_tallest(group) // group, keys=2048)


def _tallest(group: int) -> int:
    return max(_TALL, int(next_power_of_2(group)))


def _tuning(height: int, width: int, dtype: torch.dtype) -> dict[str, int]:
    """Chosen from the compiler's reports of registers and shared memory, not from timings.

    `width` is that of a key and a value together. Up to 512, every GPU from Ampere on has the
    shared memory. A load through the slots takes two stages, so five make a double buffer.
    """
    tall = height > _SHORT
    if dtype == torch.float32:  # Without tensor cores, the operands crowd the registers.
        return {"STEP": 16, "num_warps": 8 if tall else 4, "num_stages": 1}
    if width > 256:
        return {"STEP": 32, "num_warps": 4, "num_stages": 3}
    return {"STEP": 64, "num_warps": 4, "num_stages": 5 if tall else 3}
