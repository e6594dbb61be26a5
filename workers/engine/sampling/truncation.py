"""Top-k and top-p, each as the least weight that a row keeps. A row's best weight is 1."""

from collections.abc import Callable

import torch
from torch import Tensor

Nucleus = Callable[[Tensor, Tensor], Tensor]
"""From weights and a column of `top_p`, the least weight in each row's nucleus. At 1 that is 0."""

_FIRST_CANDIDATES = 256


def least_of_top_k(weights: Tensor, top_k: Tensor, top_p: Tensor, most: int) -> Tensor:
    """Top-k and then top-p among those k. A row whose k is 0 gets 0. No k is above `most`."""
    values = weights.topk(most).values * (torch.arange(most, device=weights.device) < top_k)
    sums = values.cumsum(1)
    kept = ((sums - values < top_p * sums[:, -1:]) | (top_p == 1)).sum(1, keepdim=True)
    return values.gather(1, (kept.minimum(top_k) - 1).clamp_(min=0))


def nucleus_by_sorting(weights: Tensor, top_p: Tensor) -> Tensor:
    """It reads nothing on the host, but sorts the whole vocabulary."""
    values = weights.sort(1, descending=True).values
    return _least(values, _kept(values, weights.sum(1, keepdim=True), top_p), top_p)


def nucleus_by_candidates(weights: Tensor, top_p: Tensor) -> Tensor:
    """For a CPU. The best few hundred tokens nearly always hold enough of the mass."""
    total, count = weights.sum(1, keepdim=True), _FIRST_CANDIDATES
    while True:
        values = weights.topk(min(count, weights.shape[1])).values
        kept = _kept(values, total, top_p)
        if count >= weights.shape[1] or not (kept[:, -1:] & (top_p < 1)).any():
            return _least(values, kept, top_p)
        count *= 16


def _kept(values: Tensor, total: Tensor, top_p: Tensor) -> Tensor:
    return values.cumsum(1) - values < top_p * total


def _least(values: Tensor, kept: Tensor, top_p: Tensor) -> Tensor:
    return values.gather(1, (kept.sum(1, keepdim=True) - 1).clamp_(min=0)) * (top_p < 1)
