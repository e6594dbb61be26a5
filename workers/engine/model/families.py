"""Reads a `Decoder` from a transformers model, if the description says exactly what it computes."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from scaffold.workers.engine.model.decoder import (
    Activation,
    Decoder,
    DecoderLayer,
    Linear,
    Norm,
    Projection,
    Rope,
)
from scaffold.workers.engine.model.lengths import context_length


class _Family(NamedTuple):
    prefix: str  # Of its classes' names.
    windows: Literal["none", "all", "by layer type"] = "none"
    head_norms: bool = False
    multipliers: bool = False


FAMILIES = {
    "granite": _Family("Granite", multipliers=True),
    "llama": _Family("Llama"),
    "ministral": _Family("Ministral", "by layer type"),
    "mistral": _Family("Mistral", "all"),
    "phi3": _Family("Phi3", "all"),
    "qwen2": _Family("Qwen2", "by layer type"),
    "qwen3": _Family("Qwen3", "by layer type", head_norms=True),
    "smollm3": _Family("SmolLM3", "by layer type"),
}

# What each module must be, by its name: one of the family's classes, or one of torch's.
_FAMILY_CLASSES = {
    "": "ForCausalLM",
    "model": "Model",
    "rotary_emb": "RotaryEmbedding",
    "self_attn": "Attention",
    "mlp": "MLP",
}
_TORCH_CLASSES: dict[str, type] = {
    "embed_tokens": nn.Embedding,
    "layers": nn.ModuleList,
    "head": nn.Linear,
    "proj": nn.Linear,
    "dropout": nn.Dropout,
}
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def read_decoder(model: Any) -> Decoder | None:
    """None for a model of another family, and for one that has been altered in any way."""
    family = FAMILIES.get(model.config.model_type)
    if family is None or not _is_stock(model, family):
        return None
    config, body = model.config, model.model
    layers = _layers(model)
    rope = _rope(body.rotary_emb, config, model.device)
    activations = {_activation(layer.mlp) for layer in layers}
    if rope is None or len(activations) != 1:
        return None

    multiplied, size = family.multipliers, layers[0].self_attn.head_dim
    decoder = Decoder(
        embedding=body.embed_tokens.weight.detach(),
        embedding_scale=float(body.embedding_multiplier) if multiplied else 1.0,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=size,
        rope=rope,
        activation=activations.pop(),
        residual_scale=float(layers[0].residual_multiplier) if multiplied else 1.0,
        layers=tuple(
            _layer(layer, family, _window(config, family, index))
            for index, layer in enumerate(layers)
        ),
        norm=_norm(body.norm),
        head=_projection([model.lm_head]),
        logit_scale=1 / config.logits_scaling if multiplied else 1.0,
    )
    # Pruning can leave layers with other heads than the config states.
    width = (decoder.heads + 2 * decoder.key_heads) * size
    widths = {sum(part.weight.shape[0] for part in layer.qkv.parts) for layer in decoder.layers}
    return decoder if widths == {width} and 2 * len(rope.frequencies) <= size else None


def join_projections(model: Any, *, compact: bool = False) -> None:
    """Lay q, k and v end to end in memory, and gate and up, so that each set is one product.

    The parameters become views of the joined tensors, with the same names and values. Only one
    set is held twice at a time. This alters the model, so it is not for one that a user owns.

    On a GPU, transformers loads all the weights into one allocation, where joining would leave
    gigabytes of holes. With `compact` the rest of each layer moves too, so that the holes merge
    and the next layer fits into them.
    """
    if read_decoder(model) is None:
        return
    for layer in _layers(model):
        joined = [
            _join([tensor for each in linears if (tensor := getattr(each, name)) is not None])
            for linears in (_qkv(layer.self_attn), _gate_up(layer.mlp))
            for name in ("weight", "bias")
        ]
        if compact and any(joined):
            for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight):
                weight.data = weight.data.clone()


def _layers(model: Any) -> list[Any]:
    return list(model.model.layers)[: model.config.num_hidden_layers]


def _layer(layer: Any, family: _Family, window: int) -> DecoderLayer:
    attention = layer.self_attn
    return DecoderLayer(
        attention_norm=_norm(layer.input_layernorm),
        qkv=_projection(_qkv(attention)),
        query_norm=_norm(attention.q_norm) if family.head_norms else None,
        key_norm=_norm(attention.k_norm) if family.head_norms else None,
        rotates=bool(getattr(attention, "use_rope", True)),
        scale=float(attention.scaling),
        window=window,
        out=_projection([attention.o_proj]),
        mlp_norm=_norm(layer.post_attention_layernorm),
        gate_up=_projection(_gate_up(layer.mlp)),
        down=_projection([layer.mlp.down_proj]),
    )


def _qkv(attention: Any) -> list[Any]:
    if hasattr(attention, "qkv_proj"):
        return [attention.qkv_proj]
    return [attention.q_proj, attention.k_proj, attention.v_proj]


def _gate_up(mlp: Any) -> list[Any]:
    return [mlp.gate_up_proj] if hasattr(mlp, "gate_up_proj") else [mlp.gate_proj, mlp.up_proj]


def _activation(mlp: Any) -> Activation:
    return _ACTIVATIONS[type(mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn).__name__]


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), float(module.variance_epsilon))


def _window(config: Any, family: _Family, index: int) -> int:
    slides = family.windows == "all" or (
        family.windows == "by layer type" and config.layer_types[index] == "sliding_attention"
    )
    window: int = (slides and config.sliding_window) or 0
    return window if window < context_length(config) else 0


def _rope(rotary: Any, config: Any, device: torch.device) -> Rope | None:
    """Dynamic RoPE and LongRoPE change their frequencies when a text grows past some length."""
    frequencies = rotary.inv_freq
    if rotary.rope_type in ("dynamic", "longrope"):
        switch = rotary.original_max_seq_len
        if rotary.rope_type == "longrope":
            switch = config.rope_parameters["original_max_position_embeddings"]
        if context_length(config) > switch:
            return None
        frequencies = rotary.original_inv_freq  # The owner may have run a longer text.
    elif rotary.rope_type not in ("default", "linear", "llama3", "yarn"):
        return None
    return Rope(frequencies.to(device, torch.float32), float(rotary.attention_scaling))


def _projection(linears: Sequence[Any]) -> Projection:
    parts = tuple(
        Linear(each.weight.detach(), None if each.bias is None else each.bias.detach())
        for each in linears
    )
    if not isinstance(parts[0].weight, Tensor):  # The CPU's kernels have packed them.
        return Projection(parts)
    biases = [part.bias for part in parts if part.bias is not None]
    weight = _as_one([part.weight for part in parts])
    bias = _as_one(biases) if len(biases) == len(parts) else None
    if weight is None or (biases and bias is None):
        return Projection(parts)
    return Projection((Linear(weight, bias),))


def _as_one(tensors: Sequence[Tensor]) -> Tensor | None:
    """A view of the tensors one below the other, if they lie so in one storage."""
    first, end = tensors[0], tensors[0].data_ptr()
    for tensor in tensors:
        storage = tensor.untyped_storage().data_ptr()
        if (storage, tensor.data_ptr()) != (first.untyped_storage().data_ptr(), end):
            return None
        end += tensor.nbytes
    return first.as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())


def _join(parameters: Sequence[Tensor]) -> bool:
    """Whether they had to move."""
    if not parameters or _as_one(parameters) is not None:
        return False
    joined = torch.cat([parameter.detach() for parameter in parameters])
    views = joined.split([len(parameter) for parameter in parameters])
    for parameter, view in zip(parameters, views, strict=True):
        parameter.data = view
    return True


def _is_stock(model: Any, family: _Family) -> bool:
    """Not remote code, and not hooked, patched, adapted, quantised, sharded or offloaded."""
    kind = model.config.model_type
    home = f"transformers.models.{kind}.modeling_{kind}.{family.prefix}"
    for path, module in model.named_modules(remove_duplicate=False):
        patched = "forward" in vars(module) or not _is_shipped(type(module).forward)
        if patched or _is_hooked(module) or not _fits(path.rpartition(".")[2], type(module), home):
            return False
    embedding = model.model.embed_tokens
    return (
        embedding.max_norm is None
        and getattr(model.config, "is_causal", True)
        and not getattr(model, "is_quantized", False)
        and _are_plain(model.parameters(), like=model.model.norm.weight)
    )


def _fits(name: str, kind: type, home: str) -> bool:
    """Whether a module of this name is of the class that its family puts there."""
    if name.endswith("_fn"):
        return kind.__name__ in _ACTIVATIONS
    if expected := _TORCH_CLASSES.get(name) or _TORCH_CLASSES.get(name.rpartition("_")[2]):
        return kind is expected
    suffix = "DecoderLayer" if name.isdigit() else _FAMILY_CLASSES.get(name, "RMSNorm")
    return f"{kind.__module__}.{kind.__name__}" == home + suffix


def _is_shipped(function: Any) -> bool:
    """By its globals, since a wrapper takes on the name and the module of what it wraps."""
    origin = getattr(function, "__globals__", {}).get("__name__", "")
    wrapped = getattr(function, "__wrapped__", None)
    # Where the kernels package is installed, transformers wraps its attention with it.
    shipped = origin.startswith(("transformers.", "torch.", "kernels."))
    return shipped and (wrapped is None or _is_shipped(wrapped))


def _is_hooked(module: nn.Module) -> bool:
    """transformers leaves hooks behind once it has been asked for hidden states. They only read."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    harmless = "transformers.utils.output_capturing"
    return any(getattr(hook, "__module__", None) != harmless for hook in hooks)


def _are_plain(weights: Iterable[Tensor], like: Tensor) -> bool:
    return not like.is_meta and all(
        type(weight) is nn.Parameter
        and (weight.dtype, weight.device) == (like.dtype, like.device)
        and weight.is_contiguous()
        for weight in weights
    )
