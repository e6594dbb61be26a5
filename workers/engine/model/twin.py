"""A second view of a model: modules and configuration of its own, on the same weights.

The engine changes the twin as it likes, so the user's model goes on working, in training too.
"""

import copy
from itertools import chain
from typing import Any

from torch.nn import Module


def make_twin(model: Any) -> Any:
    shared: list[object] = list(chain(model.parameters(), model.buffers()))
    shared += {getattr(tensor, "device_mesh", None) for tensor in shared}  # Of a sharded model.
    for module in model.modules():  # A hook stays the user's own, with whatever it belongs to.
        hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
        shared += [each for each in hooks if not isinstance(getattr(each, "__self__", 0), Module)]
    return copy.deepcopy(model, {id(item): item for item in shared}).eval()


def set_attention(twin: Any, name: str) -> None:
    for module in twin.modules():
        config = vars(module).get("config")
        if hasattr(config, "_attn_implementation"):
            config._attn_implementation = name
