"""One description of a Llama-style decoder, from which each device runs its own fused step.

The description holds the model's own tensors and no copies. They are contiguous, and all have one
dtype and one device. On a CPU, packed weights may stand in for the large ones.
 Calling a part runs it in plain PyTorch, which defines what the part means
and is the twin that the tuned kernels are tested against. families.py reads the description from
a transformers model.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from scaffold.workers.engine.model.attention import SoftmaxSettings
from scaffold.workers.engine.model.paged import Attend

Activation = Literal["silu", "gelu_tanh"]


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


@dataclass(frozen=True)
class Projection:
    """Linear layers that read the same input, and whose outputs lie side by side.

    There is one part if the weights lie end to end in memory, as `join_projections` leaves them.
    """

    parts: tuple[Linear, ...]

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is [rows, inputs]."""
        if len(self.parts) == 1:
            return linear(x, *self.parts[0])
        widths = [len(part.weight) for part in self.parts]
        result = x.new_empty(len(x), sum(widths))
        for (weight, bias), columns in zip(self.parts, result.split(widths, 1), strict=True):
            if bias is None:
                torch.mm(x, weight.T, out=columns)
            else:
                torch.addmm(bias, x, weight.T, out=columns)
        return result


@dataclass(frozen=True)
class Norm:
    """An RMS norm over the last dimension."""

    weight: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon)
        return (wide * scale * self.weight).to(x.dtype)


@dataclass(frozen=True)
class Rope:
    """With n frequencies, entries i and n + i of a head turn together. Those from 2n on stay."""

    frequencies: Tensor  # In float32, as radians for each position.
    scale: float  # Of the entries that turn.

    def turns(self, positions: Tensor) -> Tensor:
        """[rows, 2n] in float32: each position's scaled cosines, and then its scaled sines."""
        angles = positions[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * self.scale


@dataclass(frozen=True)
class DecoderLayer:
    attention_norm: Norm
    qkv: Projection  # The query heads, then the key heads, then the value heads.
    query_norm: Norm | None  # Of each head, before it turns. A layer has both norms or neither.
    key_norm: Norm | None
    rotates: bool
    scale: float  # Of the product of a query and a key.
    window: int  # A row sees only this many keys, if it is not 0.
    out: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor  # [vocabulary, hidden size]
    embedding_scale: float
    heads: int
    key_heads: int
    head_size: int
    rope: Rope
    activation: Activation
    residual_scale: float  # Of what attention and the MLP each add to the hidden state.
    layers: tuple[DecoderLayer, ...]
    norm: Norm
    head: Projection
    logit_scale: float

    def __call__(
        self, tokens: Tensor, positions: Tensor, outputs: Tensor, attend: Attend
    ) -> Tensor:
        """The logits of the rows that `outputs` lists."""
        hidden = self.embedding[tokens] * self.embedding_scale
        turns = self.rope.turns(positions)
        for layer in self.layers:
            states = self.split_heads(layer, layer.qkv(layer.attention_norm(hidden)), turns)
            attended = attend(*states, layer.window, SoftmaxSettings(layer.scale))
            hidden = hidden + layer.out(attended.flatten(1)) * self.residual_scale
            gated = gate(layer.gate_up(layer.mlp_norm(hidden)), self.activation)
            hidden = hidden + layer.down(gated) * self.residual_scale
        return self.head(self.norm(hidden[outputs])) * self.logit_scale

    def split_heads(
        self, layer: DecoderLayer, qkv: Tensor, turns: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values as attention takes them, each [rows, heads, size]."""
        counts = [self.heads, self.key_heads, self.key_heads]
        query, key, value = qkv.view(len(qkv), -1, self.head_size).split(counts, 1)
        if layer.query_norm and layer.key_norm:
            query, key = layer.query_norm(query), layer.key_norm(key)
        if layer.rotates:
            query, key = _rotate(query, turns), _rotate(key, turns)
        return query, key, value


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    gates, ups = gate_up.float().chunk(2, 1)
    opened = silu(gates) if activation == "silu" else gelu(gates, approximate="tanh")
    return (opened * ups).to(gate_up.dtype)


def _rotate(states: Tensor, turns: Tensor) -> Tensor:
    cos, sin = turns[:, None].chunk(2, 2)
    pairs = cos.shape[2]
    low, high, rest = states.float().tensor_split([pairs, 2 * pairs], 2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2).to(states.dtype)
