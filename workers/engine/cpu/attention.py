"""The tuned attention kernel for CPUs: the Python side of attention.c."""

import ctypes
from ctypes import c_float, c_long, c_void_p

import torch
from torch import Tensor

from scaffold.workers.engine.cpu.library import library
from scaffold.workers.engine.model.attention import Scoring
from scaffold.workers.engine.model.plan import Plan, Tile

_TABLES = ("positions", "writes", "rows", "keys", "parts", "bounds", "blocks")
_QUERIES = 48  # Three of the widest vectors, and a multiple of three of any narrower one.


class _States(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row", c_long), ("head", c_long))


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in _TABLES),
        *((name, c_long) for name in ("window", "block_count", "row_count")),
        *((name, c_long) for name in ("heads", "key_heads", "key_size", "value_size")),
        *((name, _States) for name in ("query", "key", "value")),
        *((name, c_void_p) for name in ("pool", "output", "sinks", "partial", "lse")),
        *((name, c_float) for name in ("scale", "softcap")),
    )


class CpuKernel:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan  # The job points into its arrays.
        tables = (getattr(plan, name).ctypes.data for name in _TABLES)
        self._job = _Job(*tables, plan.window, len(plan.blocks), len(plan.positions))
        self._shape: tuple[int, ...] = ()

    @staticmethod
    def tile(group: int) -> Tile:
        return Tile(rows=max(1, _QUERIES // group), keys=1024)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, pool: Tensor, scoring: Scoring
    ) -> Tensor:
        job, kernels = self._job, library(pool.dtype)
        assert kernels is not None
        rows, heads, size = query.shape
        _, key_heads, value_size = value.shape
        if self._shape != (shape := (heads, key_heads, size, value_size)):
            job.heads, job.key_heads, job.key_size, job.value_size = self._shape = shape
            self._partial = torch.empty(
                len(self._plan.rows), heads, value_size, dtype=torch.float32
            )
            self._lse = torch.empty(len(self._plan.rows), heads, dtype=torch.float32)
            job.partial, job.lse = self._partial.data_ptr(), self._lse.data_ptr()

        states = [_dense(each, pool.dtype) for each in (query, key, value)]
        job.query, job.key, job.value = ((each.data_ptr(), *each.stride()[:2]) for each in states)
        sinks = None if scoring.sinks is None else _dense(scoring.sinks, torch.float32)
        job.sinks = None if sinks is None else sinks.data_ptr()
        job.scale, job.softcap = scoring.scale, scoring.softcap
        output = torch.empty(rows, heads, value_size, dtype=pool.dtype)
        job.pool, job.output = pool.data_ptr(), output.data_ptr()
        kernels.attend(ctypes.byref(job))
        return output


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype and tensor.stride(-1) == 1:
        return tensor
    return tensor.to(dtype).contiguous()
