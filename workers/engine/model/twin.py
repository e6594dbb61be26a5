"""A second view of a model: modules and configuration of its own, on the same weights.

The engine changes the twin as it likes, so the user's model goes on working, in training too.
"""

import copy
from itertools import chain
from types import MethodType
from typing import Any

from torch.nn import Module

from scaffold.workers.engine.model.patches import Retarget, patches
from scaffold.workers.engine.model.rope import make_stateless


def make_twin(model: Any) -> Any:
    shared: list[object] = list(model.parameters())
    # Some kinds of RoPE write to their frequencies.
    shared += [each for name, each in model.named_buffers() if not name.endswith("inv_freq")]
    shared += {getattr(tensor, "device_mesh", None) for tensor in shared}  # Of a sharded model.
    for module in model.modules():  # A hook stays the user's own, with whatever it belongs to.
        hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
        shared += [each for each in hooks if not isinstance(getattr(each, "__self__", 0), Module)]
        shared += patches(module).values()
        shared.append(getattr(vars(module).get("_hf_hook"), "weights_map", None))  # Offloaded.
    twin = copy.deepcopy(model, {id(item): item for item in shared}).eval()

    retarget = Retarget(model, twin)
    for module in twin.modules():
        vars(module).update({name: retarget(each) for name, each in patches(module).items()})
        if vars(module).get("forward") == MethodType(type(module).forward, module):
            del module.forward  # Or it would not count as stock, and be fused.
    make_stateless(twin)
    return twin


def set_attention(twin: Any, name: str) -> None:
    for module in twin.modules():
        config = vars(module).get("config")
        if hasattr(config, "_attn_implementation"):
            config._attn_implementation = name
