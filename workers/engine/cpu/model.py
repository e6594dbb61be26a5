"""Swaps the tuned CPU operations into a twin, wherever they do exactly what they replace."""

from ctypes import CDLL
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from scaffold.workers.engine.cpu.attention import CpuKernel
from scaffold.workers.engine.cpu.layer import LAYERS, FusedLayer
from scaffold.workers.engine.cpu.library import library
from scaffold.workers.engine.cpu.linear import OneDnnLinear, Pack, PackedLinear, PanelLinear
from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin
from scaffold.workers.shared.devices import free_bytes


def cpu_model(model: Any) -> PagedModel | None:
    if model.dtype not in (torch.float32, torch.bfloat16):
        return None
    kernels = library(model.dtype)
    twin = make_twin(model)
    # Packed weights are a second copy.
    size = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    pack = _packer(model.dtype, kernels)
    if pack is not None and size < free_bytes(model.device) / 2:
        _swap(twin, model.dtype, kernels, pack)
    return PagedModel(twin, PlainKernel if kernels is None else CpuKernel)


def _packer(dtype: torch.dtype, kernels: CDLL | None) -> Pack | None:
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)()
    if kernels is not None and not (has_amx and dtype == torch.bfloat16):
        return partial(PanelLinear, kernels)
    return OneDnnLinear if OneDnnLinear.supports(dtype) else None


def _swap(parent: Any, dtype: torch.dtype, kernels: CDLL | None, pack: Pack) -> None:
    for name, module in parent.named_children():
        if kernels is not None and _can_fuse(module, dtype):
            setattr(parent, name, FusedLayer(module, kernels, pack))
        elif _can_pack(module, dtype):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            setattr(parent, name, PackedLinear(module, pack(weight, module.bias)))
        else:
            _swap(module, dtype, kernels, pack)


def _can_fuse(layer: Any, dtype: torch.dtype) -> bool:
    return (
        type(layer).__name__ in LAYERS
        and layer.self_attn.config.hidden_act == "silu"
        and all(
            _can_pack(part, dtype)
            if name.endswith("_proj")
            else type(part).__module__.startswith(("transformers.", "torch."))
            and _is_stock(part, dtype)
            for name, part in layer.named_modules()
        )
    )


def _can_pack(module: Any, dtype: torch.dtype) -> bool:
    if type(module) not in (torch.nn.Linear, Conv1D) or not _is_stock(module, dtype):
        return False
    return bool(module.weight.shape[isinstance(module, torch.nn.Linear)] % 2 == 0)  # bf16 in pairs


def _is_stock(module: torch.nn.Module, dtype: torch.dtype) -> bool:
    """Not hooked, patched, sharded, offloaded or quantised."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not hooked and all(
        type(weight) is torch.nn.Parameter and weight.dtype == dtype and weight.is_cpu
        for weight in module.parameters(recurse=False)
    )
