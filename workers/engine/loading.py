"""Loads an engine's model. On a CPU, one that the kernels run whole is kept in their form alone."""

import os

import torch
from transformers import AutoModelForCausalLM

from scaffold.core.base.errors import ConfigError
from scaffold.workers.engine.cpu.compact import compact
from scaffold.workers.engine.cpu.library import library
from scaffold.workers.engine.model.families import FAMILIES, read_decoder
from scaffold.workers.engine.options import Options, wants_plain_kernels
from scaffold.workers.shared.devices import pick_device
from scaffold.workers.shared.pretrained import Loaded, load


def load_model(options: Options) -> Loaded:
    is_named = isinstance(options.model, str | os.PathLike)
    device = pick_device(options.loading["device"]) if is_named else None
    obstacle = _obstacle(options, device or getattr(options.model, "device", None))
    _check_quantization(options, obstacle)
    loaded = load(
        options.model,
        auto_class=AutoModelForCausalLM,
        widened_later=() if obstacle else FAMILIES,
        **options.loading,
    )
    model = loaded.model
    dtype = torch.float32 if loaded.is_narrow else model.dtype
    if obstacle is None and (is_named or options.quantization):
        obstacle = _obstacle(options, model.device) or _obstacle_in(model, dtype)
    _check_quantization(options, obstacle)

    if obstacle is None and is_named and (kernels := library(dtype)) is not None:
        compact(model, dtype, kernels.panel_columns(), quantised=bool(options.quantization))
    if loaded.is_narrow:
        model.float().config.dtype = dtype
    return loaded


def _obstacle(options: Options, device: torch.device | None) -> str | None:
    """Why the C kernels cannot run the whole step, as far as that shows before loading."""
    if device is not None and device.type != "cpu":
        return f"it is for CPUs, and the model is on {device.type}. Pass device='cpu', or drop it"
    if options.tensor_parallel > 1:
        return "it cannot go with tensor_parallel"
    return "SCAFFOLD_KERNELS=plain turns its kernels off" if wants_plain_kernels() else None


def _obstacle_in(model: torch.nn.Module, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float32, torch.bfloat16):
        return f"it needs a dtype of float32 or bfloat16, not {dtype}"
    if read_decoder(model) is None:
        return (
            f"it serves only unaltered models of these types: {', '.join(FAMILIES)}. This one is "
            "of another type, or has adapters, hooks, dynamic RoPE or quantised weights"
        )
    return "its kernels need a C compiler. Install one" if library(dtype) is None else None


def _check_quantization(options: Options, obstacle: str | None) -> None:
    if options.quantization and obstacle:
        raise ConfigError(f"quantization={options.quantization!r} cannot be had: {obstacle}.")
