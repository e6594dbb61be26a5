"""The C attention kernel, for a model that otherwise runs in PyTorch."""

import ctypes

import torch
from torch import Tensor

from scaffold.workers.engine.cpu import structs
from scaffold.workers.engine.cpu.library import library
from scaffold.workers.engine.model.attention import SoftmaxSettings
from scaffold.workers.engine.model.plan import Plan, Tile

_QUERIES = 48  # Three of the widest vectors, and a multiple of three of any narrower one.


class CpuKernel:
    """It lays each page of the pool out by head, so no other kernel can read that pool."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan  # The structure points into its arrays.
        self._struct = structs.Plan.of(plan)

    @staticmethod
    def tile(group: int) -> Tile:
        return Tile(rows=max(1, _QUERIES // group), keys=1024)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, pool: Tensor, softmax: SoftmaxSettings
    ) -> Tensor:
        kernels = library(pool.dtype)
        assert kernels is not None
        (rows, heads, size), (_, key_heads, value_size) = query.shape, value.shape
        query, key, value = (each.to(pool.dtype).contiguous() for each in (query, key, value))
        sinks = None if softmax.sinks is None else softmax.sinks.float().contiguous()
        lse = torch.empty(len(self._plan.rows), heads, dtype=torch.float32)
        partial = lse.new_empty(*lse.shape, value_size)
        output = pool.new_empty(rows, heads, value_size)
        attention = structs.Attention(
            self._struct,
            *(heads, key_heads, size, value_size),
            *map(structs.address, (query, pool, sinks, partial, lse)),
            softmax.scale,
            softmax.softcap,
        )
        call = structs.AttentionCall(attention, *map(structs.address, (key, value, output)), rows)
        kernels.run_attention(torch.get_num_threads(), ctypes.byref(call))
        return output
