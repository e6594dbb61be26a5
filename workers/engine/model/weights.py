"""New weights for a loaded model."""

import reprlib
from collections.abc import Mapping
from typing import Any

import torch

from scaffold.core.base.errors import ConfigError


def check_weights(model: Any, state_dict: Mapping[str, Any]) -> None:
    """Every tensor is checked before any is copied, so a mistake changes nothing."""
    current = model.state_dict()
    if unknown := [name for name in state_dict if name not in current]:
        raise ConfigError(f"The model has no weights named {reprlib.repr(unknown)}.")
    for name, tensor in state_dict.items():
        if not isinstance(tensor, torch.Tensor) or tensor.shape != current[name].shape:
            got = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise ConfigError(
                f"{name} must be a tensor of {tuple(current[name].shape)}, not {got}."
            )
    own = {name: weight for name, weight in model.named_parameters() if not weight.is_meta}
    for name, tensor in {**own, **state_dict}.items():
        if not _is_usable(tensor, current.get(name, tensor).dtype):
            raise ConfigError(
                f"{name} holds NaN, infinity, a value too large for the model's dtype, or no data. "
                "Nothing was updated."
            )


def _is_usable(tensor: Any, dtype: torch.dtype) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.element_size() == 1:
        return True  # Sharded or quantised.
    return not tensor.is_meta and bool(tensor.to(dtype).sum(dtype=torch.float32).isfinite())


def load_weights(model: Any, state_dict: Mapping[str, Any]) -> None:
    current = model.state_dict()
    for name, tensor in state_dict.items():
        if hasattr(current[name], "placements"):  # This rank holds a share of it.
            from torch.distributed.tensor import distribute_tensor

            layout = (current[name].device_mesh, current[name].placements)
            tensor = distribute_tensor(tensor.detach(), *layout, src_data_rank=None)
        current[name].copy_(tensor)
