"""Attention over the KV pool: the contract of a kernel, and the plain PyTorch one."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from scaffold.workers.engine.model.plan import Ints, Plan, Tile
from scaffold.workers.engine.scheduling.prefix_tree import ZERO_SLOT

# Finite, so that a row which sees none of a block's keys gets no weight instead of NaN.
_HIDDEN = -1e30


@dataclass(frozen=True)
class SoftmaxSettings:
    """How a layer turns products into weights. `sinks` has a logit for each head."""

    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None


class Kernel(Protocol):
    """Made once for a plan, and called by each layer that the plan fits."""

    def __init__(self, plan: Plan, device: torch.device) -> None: ...

    @staticmethod
    def tile(group: int) -> Tile:
        """The blocks to plan when `group` query heads share a key head."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, pool: Tensor, softmax: SoftmaxSettings
    ) -> Tensor:
        """Store the keys and values in the pool, then attend.

        The first three and the result are [rows, heads, size], and only the result need be
        contiguous. The pool is [slots, key heads, key size + value size].
        """


class PlainKernel:
    """Runs anywhere. Blocks of about the same shape are padded into one batched product."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._slot_mapping = _to_device(plan.slot_mapping, device)
        shapes = np.stack([_round_up(plan.blocks[:, 1], 1), _round_up(plan.blocks[:, 3], 32)], 1)
        places = np.zeros(len(plan.rows) + 1, np.int32)  # Of each part among the padded results.
        self._buckets = []
        done = 0
        for height, width in np.unique(shapes, axis=0):
            blocks = plan.blocks[(shapes == (height, width)).all(1)]
            first_part, parts, first_key, keys, first_position = blocks.T[:, :, None]
            down, across = np.arange(height), np.arange(width)
            part = first_part + np.minimum(down, parts - 1)
            places[part] = done + np.arange(part.size).reshape(part.shape)
            done += part.size
            rows = plan.rows[part]
            real = across < keys
            slots = np.where(real, plan.keys[first_key + np.minimum(across, keys - 1)], ZERO_SLOT)
            distance = plan.positions[rows][:, :, None] - (first_position + across)[:, None]
            seen = real[:, None] & (distance >= 0) & (distance < (plan.window or np.inf))
            mask = torch.from_numpy(np.where(seen, 0, _HIDDEN).astype(np.float32)).to(device)
            self._buckets.append((_to_device(rows, device), _to_device(slots, device), mask))

        counts = np.diff(plan.bounds)[:, None]
        nth = np.arange(counts.max())
        merged = plan.parts[plan.bounds[:-1, None] + np.minimum(nth, counts - 1)]
        self._merged = _to_device(places[merged], device)
        self._repeated = torch.from_numpy(nth >= counts)[..., None].to(device)

    @staticmethod
    def tile(group: int) -> Tile:
        return Tile(rows=128, keys=1024)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, pool: Tensor, softmax: SoftmaxSettings
    ) -> Tensor:
        pool.index_copy_(0, self._slot_mapping, torch.cat([key, value], -1).to(pool.dtype))
        scaled = query.float() * softmax.scale
        results = [_attend(scaled, pool, *bucket, softmax.softcap) for bucket in self._buckets]
        outputs = torch.cat([output for output, _ in results])[self._merged]
        weights = torch.cat([lse for _, lse in results])[self._merged]
        weights.masked_fill_(self._repeated, -torch.inf)
        if softmax.sinks is not None:
            weights = torch.cat([weights, softmax.sinks.float().expand(len(query), 1, -1)], 1)
        weights = weights.softmax(1)[:, : outputs.shape[1], :, None]
        return (outputs * weights).sum(1).to(query.dtype)


def _attend(
    query: Tensor, pool: Tensor, rows: Tensor, slots: Tensor, mask: Tensor, softcap: float
) -> tuple[Tensor, Tensor]:
    """One bucket's results [parts, heads, size], and their log-sum-exps [parts, heads]."""
    (blocks, height), (_, heads, size), key_heads = rows.shape, query.shape, pool.shape[1]
    stored = pool.index_select(0, slots.view(-1)).float().view(blocks, -1, *pool.shape[1:])
    stored = stored.transpose(1, 2)
    # Query heads that share a key head become more rows of the same product.
    folded = query[rows].view(blocks, height, key_heads, -1, size).permute(0, 2, 3, 1, 4)
    scores = folded.flatten(2, 3) @ stored[..., :size].transpose(2, 3)
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    scores.view(blocks, heads, height, -1).add_(mask[:, None])
    weights = scores.softmax(-1)
    lse = scores.amax(-1) - weights.amax(-1).log()
    output = (weights @ stored[..., size:]).view(blocks, heads, height, -1)
    return (
        output.transpose(1, 2).flatten(0, 1),
        lse.view(blocks, heads, height).transpose(1, 2).flatten(0, 1),
    )


def _round_up(sizes: Ints, least: int) -> Ints:
    """To a power of two, or one and a half times one."""
    step = np.maximum(least, 2 ** np.floor(np.log2(sizes)).astype(np.int32) // 2)
    return (-(-sizes // step) * step).astype(np.int32)


def _to_device(indexes: Ints, device: torch.device) -> Tensor:
    return torch.from_numpy(indexes.astype(np.int64)).to(device)
