"""A Llama-style decoder layer in ten calls. transformers' own takes some sixty, and on a small
model that overhead costs as much as the arithmetic."""

from ctypes import CDLL
from typing import Any

import torch
from torch import Tensor

from scaffold.workers.engine.cpu.linear import Linear, Pack
from scaffold.workers.engine.model.attention import Scoring
from scaffold.workers.engine.model.paged import Attend

LAYERS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


class FusedLayer(torch.nn.Module):
    def __init__(self, layer: Any, kernels: CDLL, pack: Pack) -> None:
        super().__init__()
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self.attention_type = getattr(layer, "attention_type", None)  # Some models look at it.
        self._kernels = kernels
        self._size = attention.head_dim
        self._heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self._scoring = Scoring(attention.scaling)
        # Qwen says which layers slide. Mistral's all do, and Llama ignores the setting.
        mistral = config.sliding_window if config.model_type == "mistral" else None
        self._window = getattr(attention, "sliding_window", mistral) or 0

        self._qkv = _joined(pack, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = _joined(pack, attention.o_proj)
        self._gate_up = _joined(pack, mlp.gate_proj, mlp.up_proj)
        self._down = _joined(pack, mlp.down_proj)
        self._before_attention = _Norm(kernels, layer.input_layernorm)
        self._before_mlp = _Norm(kernels, layer.post_attention_layernorm)
        norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        self._head_norms = [_Norm(kernels, norm) for norm in norms if norm is not None]

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        scaffold_attend: Attend,
        **_: Any,
    ) -> Tensor:
        rows, size = hidden.shape[1], self._size
        heads = self._qkv(self._before_attention(hidden)).view(rows, -1, size)
        query, key, value = heads.split_with_sizes(self._heads, 1)
        for states, norm in zip((query, key), self._head_norms, strict=False):
            states.copy_(norm(states))
        cos, sin = (each.contiguous() for each in position_embeddings)
        pointers = (heads.data_ptr(), cos.data_ptr(), sin.data_ptr())
        self._kernels.rotate(*pointers, rows, heads.stride(0), sum(self._heads[:2]), size)
        attended = scaffold_attend(query, key, value, self._window, self._scoring)
        hidden = self._out(attended.view(1, rows, -1)).add_(hidden)

        both = self._gate_up(self._before_mlp(hidden))
        gated = both.new_empty((1, rows, both.shape[2] // 2))
        self._kernels.gate(both.data_ptr(), gated.data_ptr(), rows, gated.shape[2])
        return self._down(gated).add_(hidden)


class _Norm:
    def __init__(self, kernels: CDLL, norm: Any) -> None:
        self._run = kernels.rms_norm
        self._weight = norm.weight.contiguous()
        self._size = len(self._weight)
        self._epsilon = norm.variance_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        y = torch.empty_like(x)
        pointers = (x.data_ptr(), self._weight.data_ptr(), y.data_ptr())
        self._run(*pointers, x.numel() // self._size, self._size, self._epsilon)
        return y


def _joined(pack: Pack, *linears: Any) -> Linear:
    """One product for layers that read the same input."""
    biases = [each.bias for each in linears if each.bias is not None]
    weight = torch.cat([each.weight for each in linears])
    return pack(weight, torch.cat(biases) if biases else None)
