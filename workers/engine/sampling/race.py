"""Draws a token for each row of weights, with a random stream of the row's own.

A token wins a race: its weight is divided by exponential noise, and the largest is drawn. The noise
is a hash of the seed, the position and the token, so the batch has no part in it. Rounding does
differ between batches, but it changes a race only in a near tie, where a cumulative sum would
shift at every boundary. To need little noise, blocks of tokens race first, and then the winner's
tokens.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scaffold.workers.engine.transfers import send

# The constants of SplitMix64 (Steele, Lea and Flood 2014).
_STRIDE = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_MASK = (1 << 64) - 1


class Race:
    """Its weights are `width` wide, so there is at least one column of padding."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._block = min(256, 1 << (vocabulary.bit_length() + 1) // 2)  # Near the square root.
        self.width = (vocabulary // self._block + 1) * self._block
        count = self._block + self.width // self._block
        self._steps = torch.arange(count, device=device) * _signed(_STRIDE)

    def __call__(self, weights: Tensor, keys: NDArray[np.uint64], positions: list[int]) -> Tensor:
        size, blocks = self._block, weights.view(len(weights), -1, self._block)
        streams = _mix(keys + np.array(positions, np.uint64)).view(np.int64)
        noise = _exponential(send(streams, weights.device)[:, None] + self._steps)
        block = (blocks.sum(2) / noise[:, size:]).argmax(1, keepdim=True)
        inside = blocks.gather(1, block[:, :, None].expand(-1, 1, size))[:, 0]
        return block * size + (inside / noise[:, :size]).argmax(1, keepdim=True)


def stream_keys(seeds: Iterable[int]) -> NDArray[np.uint64]:
    return _mix(np.array([seed & _MASK for seed in seeds], np.uint64))


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = values + np.uint64(_STRIDE)
    for shift, factor in _ROUNDS:
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def _exponential(bits: Tensor) -> Tensor:
    """Noise from each counter. torch has no unsigned shift, so the sign is masked away."""
    for shift, factor in _ROUNDS:
        bits = (bits ^ ((bits >> shift) & (_MASK >> shift))) * _signed(factor)
    # Small noise is what lets a rare token win, so that end keeps its precision.
    uniform = (((bits >> 16) & (_MASK >> 16)) + 1).float() * 2.0**-48
    return -torch.log1p(-uniform.clamp_(max=1 - 2.0**-24))


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value
