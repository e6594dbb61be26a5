"""Top-p on a GPU, with no sort and nothing read on the host.

The least weight of a nucleus is the largest threshold at or above which `top_p` of the mass lies.
Floats from 0 to 1 are ordered as their 30 bits are, so that threshold can be found three bits at a
time: each pass over a row adds up the mass above eight candidates.
"""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from scaffold.workers.engine.sampling.truncation import nucleus_by_sorting
from scaffold.workers.engine.scheduling.sequence import Unsupported

_STEP = 1024


@triton.jit
def _least_kept(
    weights: tl.tensor, top_p: tl.tensor, least: tl.tensor, width: tl.tensor, STEP: tl.constexpr
) -> None:
    """The grid is (rows,)."""
    row = tl.program_id(0)
    share = tl.load(top_p + row)
    weights += row.to(tl.int64) * width
    digit = tl.arange(0, 8)
    found = tl.zeros([], tl.int32)
    wanted = tl.zeros([], tl.float32)
    if share < 1:
        for nth in range(10):
            candidates = found + (digit << (27 - 3 * nth))
            mass = tl.zeros([8, STEP], tl.float32)
            for start in range(0, width, STEP):
                place = start + tl.arange(0, STEP)
                some = tl.load(weights + place, place < width, 0.0)
                is_above = some.to(tl.int32, bitcast=True)[None, :] >= candidates[:, None]
                mass += tl.where(is_above, some[None, :], 0.0)
            above = tl.sum(mass, 1)
            wanted = tl.maximum(wanted, share * tl.max(above, 0))  # The first pass sees it all.
            found = tl.max(tl.where(above >= wanted, candidates, found), 0)
    tl.store(least + row, found.to(tl.float32, bitcast=True))


def nucleus_by_search(weights: Tensor, top_p: Tensor) -> Tensor:
    """A `Nucleus`, for contiguous weights."""
    least = weights.new_empty(len(weights), 1)
    with torch.cuda.device_of(weights):  # Triton launches on the current device.
        _least_kept[(len(weights),)](
            weights, top_p.contiguous(), least, weights.shape[1], STEP=_STEP, num_warps=8
        )
    return least


def check_nucleus(device: torch.device) -> None:
    """Raise unless the kernel agrees with sorting. The weights add up without rounding."""
    weights = (torch.arange(3 * 2560, device=device) * 37 % 64 + 1).view(3, -1) / 64
    top_p = torch.tensor([[0.5], [0.875], [1.0]], device=device)
    if not torch.equal(nucleus_by_search(weights, top_p), nucleus_by_sorting(weights, top_p)):
        raise Unsupported("its kernel gives another nucleus than sorting does")
