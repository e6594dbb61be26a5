"""Picks the tuned model on a CPU.

A described decoder runs whole in C. Any other model gets the tuned operations swapped into a twin,
wherever they do exactly what they replace.
"""

from ctypes import CDLL
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from scaffold.workers.engine.cpu.attention import CpuKernel
from scaffold.workers.engine.cpu.library import library
from scaffold.workers.engine.cpu.linear import OneDnnLinear, Pack, PackedLinear, PanelLinear
from scaffold.workers.engine.cpu.step import NativeModel
from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.families import read_decoder
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin
from scaffold.workers.engine.scheduling.sequence import Unsupported
from scaffold.workers.shared.devices import free_bytes


def cpu_model(model: Any, *, quantised: bool = False) -> PagedModel | None:
    if model.dtype not in (torch.float32, torch.bfloat16):
        return None
    kernels = library(model.dtype)
    twin = make_twin(model)
    # What is still a parameter would be packed as a second copy.
    has_room = sum(weight.nbytes for weight in model.parameters()) < free_bytes(model.device) / 2
    if kernels is not None and (has_room or quantised) and (decoder := read_decoder(twin)):
        return NativeModel(twin, decoder, kernels, quantised=quantised)
    if quantised:
        raise Unsupported("it has been altered")
    if has_room and (pack := _packer(model.dtype, kernels)) is not None:
        _swap(twin, model.dtype, pack)
    return PagedModel(twin, PlainKernel if kernels is None else CpuKernel)


def _packer(dtype: torch.dtype, kernels: CDLL | None) -> Pack | None:
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)()
    if kernels is not None and not (has_amx and dtype == torch.bfloat16):
        return partial(PanelLinear, kernels)
    return OneDnnLinear if OneDnnLinear.supports(dtype) else None


def _swap(parent: Any, dtype: torch.dtype, pack: Pack) -> None:
    for name, module in parent.named_children():
        if _can_pack(module, dtype):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            setattr(parent, name, PackedLinear(module, pack(weight, module.bias)))
        else:
            _swap(module, dtype, pack)


def _can_pack(module: Any, dtype: torch.dtype) -> bool:
    return type(module) in (torch.nn.Linear, Conv1D) and _is_stock(module, dtype)


def _is_stock(module: torch.nn.Module, dtype: torch.dtype) -> bool:
    """Not hooked, patched, sharded, offloaded or quantised."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not hooked and all(
        type(weight) is torch.nn.Parameter and weight.dtype == dtype and weight.is_cpu
        for weight in module.parameters(recurse=False)
    )
