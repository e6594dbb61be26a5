"""A described decoder in eleven launches a layer. transformers' own layer takes over forty.

Four are products, three are attention, and four are the kernels of layer_kernels.py. Weights that
are not joined take three more products.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from scaffold.workers.engine.gpu import layer_kernels
from scaffold.workers.engine.gpu.attention import TableKernel
from scaffold.workers.engine.gpu.graphs import GraphedModel
from scaffold.workers.engine.model.attention import SoftmaxSettings
from scaffold.workers.engine.model.decoder import Activation, Decoder, DecoderLayer, Norm
from scaffold.workers.engine.model.paged import Attend

_GATE_STEP = 1024


class FusedModel(GraphedModel):
    def __init__(self, twin: Any, decoder: Decoder) -> None:
        self._decoder = decoder
        super().__init__(twin)

    def forward(self, tokens: Tensor, positions: Tensor, outputs: Tensor, attend: Attend) -> Tensor:
        """No step runs this. It shows the base class the layers as the description has them."""
        return self._decoder(tokens, positions, outputs, attend)

    def _forward_with(
        self, kernels: Sequence[TableKernel], tokens: Tensor, positions: Tensor, outputs: Tensor
    ) -> Tensor:
        decoder = self._decoder
        turns = decoder.rope.turns(positions)
        # What a half of a layer adds to the hidden state is added by the norm that follows it.
        addend, scale = decoder.embedding[tokens], decoder.embedding_scale
        hidden = torch.zeros_like(addend)
        with torch.cuda.device_of(hidden):  # Triton launches on the current device.
            for layer, kernel, pool in zip(decoder.layers, kernels, self.pools, strict=True):
                qkv = layer.qkv(add_and_norm(hidden, addend, scale, layer.attention_norm))
                query = rotate_and_store(decoder, layer, qkv, turns, kernel, pool)
                attended = kernel.attend(query, pool, SoftmaxSettings(layer.scale))
                addend, scale = layer.out(attended.flatten(1)), decoder.residual_scale
                gate_up = layer.gate_up(add_and_norm(hidden, addend, scale, layer.mlp_norm))
                addend = layer.down(gate(gate_up, decoder.activation))
            logits = decoder.head(add_and_norm(hidden, addend, scale, decoder.norm)[outputs])
        return logits if decoder.logit_scale == 1 else logits.mul_(decoder.logit_scale)


def add_and_norm(hidden: Tensor, addend: Tensor, scale: float, norm: Norm) -> Tensor:
    """Add `scale * addend` to `hidden` in place, and return the norm of the sum."""
    (rows, size), output = hidden.shape, torch.empty_like(hidden)
    padded = next_power_of_2(size)
    layer_kernels.add_and_norm[(rows,)](
        *(hidden, addend, norm.weight, output, scale, norm.epsilon),
        SIZE=size,
        SIZE_PAD=padded,
        num_warps=4 if padded <= 2048 else 8,
    )
    return output


def rotate_and_store(
    decoder: Decoder,
    layer: DecoderLayer,
    qkv: Tensor,
    turns: Tensor,
    kernel: TableKernel,
    pool: Tensor,
) -> Tensor:
    """As `Decoder.split_heads`, but the keys and values go to their slots in the pool."""
    rows, size, group = len(qkv), decoder.head_size, decoder.heads // decoder.key_heads
    query = qkv.new_empty(rows, decoder.heads, size)
    layer_kernels.rotate_and_store[rows, decoder.key_heads](
        *(kernel.table, kernel.first, qkv, turns),
        *_arguments(layer.query_norm),
        *_arguments(layer.key_norm),
        *(query, pool),
        PAIRS=len(decoder.rope.frequencies) if layer.rotates else 0,
        KEY_HEADS=decoder.key_heads,
        GROUP=group,
        GROUP_PAD=next_power_of_2(group),
        SIZE=size,
        SIZE_PAD=next_power_of_2(size),
        num_warps=2,
    )
    return query


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, size)
    layer_kernels.gate[rows, cdiv(size, _GATE_STEP)](
        gate_up, output, GELU=activation == "gelu_tanh", SIZE=size, STEP=_GATE_STEP
    )
    return output


def _arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.epsilon)
