"""The host's side of the Triton kernels: the table that they read, and their launches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from scaffold.workers.engine.gpu import kernels
from scaffold.workers.engine.gpu.tiles import attention_tiles
from scaffold.workers.engine.model.attention import SoftmaxSettings
from scaffold.workers.engine.model.plan import Ints, Plan, Tile
from scaffold.workers.engine.scheduling.sequence import Unsupported

_TALL = 64  # The lines of a block, which are its rows times the query heads of a group.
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
        self, query: Tensor, key: Tensor, value: Tensor, pool: Tensor, softmax: SoftmaxSettings
    ) -> Tensor:
        # Most models' are contiguous already. Strides as arguments would compile more variants.
        self.store(key.contiguous(), value.contiguous(), pool)
        return self.attend(query.contiguous(), pool, softmax)

    def store(self, key: Tensor, value: Tensor, pool: Tensor) -> None:
        rows, key_heads, size = key.shape
        with torch.cuda.device_of(pool):  # Triton launches on the current device.
            kernels.store[rows, key_heads](
                self.table, self.first, key, value, pool, **_shape(pool, size), num_warps=1
            )

    def attend(self, query: Tensor, pool: Tensor, softmax: SoftmaxSettings) -> Tensor:
        """The step's own keys and values must be in the pool."""
        (rows, heads, key_size), key_heads = query.shape, pool.shape[1]
        sinks = softmax.sinks
        if sinks is not None and sinks.shape != (heads,):  # It would be read out of bounds.
            raise Unsupported("its attention sinks are not one for each head")
        shape = _shape(pool, key_size)
        values = {name: shape[name] for name in ("VALUE", "VALUE_PAD")}
        partials = query.new_empty(self.parts, heads, shape["VALUE"], dtype=torch.float32)
        lses = query.new_empty(self.parts, heads, dtype=torch.float32)
        output = query.new_empty(rows, heads, shape["VALUE"])

        plan, group = (self.table, self.first), heads // key_heads
        short, tall = attention_tiles(pool, shape["KEY_PAD"] + shape["VALUE_PAD"])
        launches = [(tall, short.height, cdiv(max(_TALL, group), tall.height)), (short, 0, 1)]
        with torch.cuda.device_of(pool):
            for tiles, above, pieces in launches:
                programs = min(self.blocks, cdiv(_PROGRAMS, key_heads * pieces))
                kernels.attend[programs, key_heads, pieces](
                    *(*plan, query, pool, partials, lses),
                    float(softmax.scale),
                    self.window or _NO_WINDOW,
                    SOFTCAP=float(softmax.softcap),
                    GROUP=group,
                    ABOVE=above,
                    **shape,
                    **tiles.arguments,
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
        return Tile(rows=max(1, _TALL // group), keys=2048)


def _shape(pool: Tensor, key_size: int) -> dict[str, int]:
    sizes = {"KEY": key_size, "VALUE": pool.shape[2] - key_size}
    padded = {f"{name}_PAD": max(16, next_power_of_2(size)) for name, size in sizes.items()}
    return {"KEY_HEADS": pool.shape[1], **sizes, **padded}
