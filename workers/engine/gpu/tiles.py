"""The tile sizes of the kernels that multiply, for each kind of GPU.

They are chosen from the compiler's reports of registers and shared memory, not from timings. The
tightest fits are a T4's 64 KB of shared memory and an RTX 4090's 99 KB.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Tiles(NamedTuple):
    """A program takes `height` rows at once, and goes `step` at a time along what it sums over."""

    height: int
    step: int
    warps: int
    stages: int

    @property
    def arguments(self) -> dict[str, int]:
        names = ("HEIGHT", "STEP", "num_warps", "num_stages")
        return dict(zip(names, self, strict=True))


def attention_tiles(pool: Tensor, width: int) -> tuple[Tiles, Tiles]:
    """For short blocks and for tall ones. `width` is that of a key and a value, up to 512.

    Tensor cores need 16 rows for a warp's product, and 64 for a Hopper warp group's. A load
    through the slots takes two stages, so five stages make a double buffer.
    """
    if not _uses_tensor_cores(pool):  # The operands crowd the registers, and idle rows cost time.
        return Tiles(8, 16, 4, 1), Tiles(16, 16, 8, 1)
    if width > 256:
        return Tiles(16, 32, 4, 3), Tiles(64, 32, 8, 3)
    return Tiles(16, 64, 4, 3), Tiles(64, 64, 4, 5)


def expert_tiles(weights: Tensor, rows_each: float) -> Tiles:
    if not _uses_tensor_cores(weights):
        return Tiles(16, 16, 4, 2)
    return Tiles(16, 128, 4, 3) if rows_each <= 16 else Tiles(64, 64, 4, 3)


def _uses_tensor_cores(operand: Tensor) -> bool:
    """They would round float32, and Triton does not use those of GPUs before Ampere."""
    return (
        operand.dtype != torch.float32 and torch.cuda.get_device_capability(operand.device)[0] >= 8
    )
