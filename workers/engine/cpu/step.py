"""A described decoder whose whole step is one call of C. native/decoder.h is the other side."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scaffold.workers.engine.cpu import structs
from scaffold.workers.engine.cpu.attention import CpuKernel
from scaffold.workers.engine.cpu.matrix import Arena, Matrix
from scaffold.workers.engine.model.decoder import Decoder, DecoderLayer, Norm, Projection
from scaffold.workers.engine.model.paged import Layer, PagedModel
from scaffold.workers.engine.scheduling.batch import Batch

_FEW_ROWS, _SHORT_BLOCK = 4, 256  # A lone row's keys are cut up, so that every thread gets some.


class NativeModel(PagedModel):
    """It packs a copy of any weight that is not packed already, as in a model of the user's."""

    def __init__(
        self, twin: Any, decoder: Decoder, kernels: ctypes.CDLL, *, quantised: bool = False
    ) -> None:
        self._described, self._dtype = decoder, twin.dtype
        super().__init__(twin, CpuKernel)
        self._kernels = kernels
        self._quantised = quantised
        self._arena = Arena(sum(weight.nbytes for weight in twin.parameters()) * 17 // 16)
        self._matrices: dict[int, Matrix] = {}
        self._kept: list[Tensor] = []  # The structures point into these, and into the matrices.
        self._buffers: dict[str, Tensor] = {}

        self._layers = (structs.Layer * len(self.layers))(
            *map(self._layer, decoder.layers, self.layers)
        )
        self._decoder = structs.Decoder(
            self._matrix(decoder.embedding, quantised=False).struct(),
            self._projection(decoder.head, quantised=False),
            self._norm(decoder.norm),
            ctypes.addressof(self._layers),
            structs.address(self._floats(decoder.rope.frequencies)),
            len(self.layers),
            decoder.heads,
            decoder.key_heads,
            decoder.head_size,
            len(decoder.rope.frequencies),
            decoder.activation == "gelu_tanh",
            decoder.embedding_scale,
            decoder.residual_scale,
            decoder.logit_scale,
            decoder.rope.scale,
        )
        products = [each for layer in self._layers for each in (layer.qkv, layer.gate_up)]
        self._width = max(sum(part.outputs for part in each.parts) for each in products)

    def allocate(self, pages: int) -> None:
        super().allocate(pages)
        for layer, pool in zip(self._layers, self.pools, strict=True):
            layer.pool = pool.data_ptr()

    def _logits_of(self, batch: Batch) -> Tensor:
        decoder, rows, outputs = self._decoder, len(batch.tokens), len(batch.outputs)
        tile = CpuKernel.tile(self.layers[0].group)
        if rows <= _FEW_ROWS:
            tile = tile._replace(keys=_SHORT_BLOCK)
        plans = [planner.plan(batch, tile) for planner in self._planners.values()]
        plan_structs = (structs.Plan * len(plans))(*map(structs.Plan.of, plans))
        indexes = np.array(batch.tokens + batch.outputs, np.int32)
        if batch.fed is not None:
            indexes[: len(batch.fed)] = batch.fed.numpy()

        hidden, vocabulary = decoder.embedding.inputs, decoder.head.parts[0].outputs
        parts = max(len(plan.rows) for plan in plans) * decoder.heads
        stride = structs.Operand.words(max(hidden, self._width))
        step = structs.Step(
            ctypes.addressof(decoder),
            ctypes.addressof(plan_structs),
            indexes.ctypes.data,
            indexes[rows:].ctypes.data,
            rows,
            outputs,
            self._width,
            self._buffer("hidden", rows * hidden),
            self._buffer("states", rows * self._width),
            self._buffer("turns", rows * decoder.head_size),
            self._buffer("partial", parts * decoder.head_size),
            self._buffer("lse", parts),
            self._buffer("logits", outputs * vocabulary),
            self._buffer("queries", rows * decoder.heads * decoder.head_size),
            structs.Operand(self._buffer("operand", rows * stride), stride),
        )
        self._kernels.run_step(torch.get_num_threads(), ctypes.byref(step))
        return self._buffers["logits"][: outputs * vocabulary].view(outputs, vocabulary)

    def _survey(self) -> list[Layer]:
        decoder = self._described
        shape = (decoder.key_heads, decoder.heads // decoder.key_heads, 2 * decoder.head_size)
        return [Layer(*shape, layer.window, self._dtype, self.device) for layer in decoder.layers]

    def _buffer(self, name: str, words: int) -> int:
        """Kept from step to step, since fresh memory costs a page fault for every 4 KB."""
        if name not in self._buffers or len(self._buffers[name]) < words:
            self._buffers[name] = torch.empty(words, dtype=torch.float32)
        return self._buffers[name].data_ptr()

    def _layer(self, layer: DecoderLayer, surveyed: Layer) -> structs.Layer:
        norms = (layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm)
        products = (layer.qkv, layer.out, layer.gate_up, layer.down)
        return structs.Layer(
            *map(self._norm, norms),
            *(self._projection(each, quantised=self._quantised) for each in products),
            None,
            list(self._planners).index(surveyed.kind),
            layer.rotates,
            layer.scale,
        )

    def _norm(self, norm: Norm | None) -> structs.Norm:
        if norm is None:
            return structs.Norm()
        return structs.Norm(structs.address(self._floats(norm.weight)), norm.epsilon)

    def _projection(self, projection: Projection, *, quantised: bool) -> structs.Projection:
        parts = [
            self._matrix(weight, quantised=quantised).struct(self._floats(bias))
            for weight, bias in projection.parts
        ]
        return structs.Projection(tuple(parts), len(parts))

    def _matrix(self, weight: Tensor | Matrix, *, quantised: bool) -> Matrix:
        if isinstance(weight, Matrix):
            return weight
        if (key := weight.data_ptr()) not in self._matrices:
            columns = self._kernels.panel_columns()
            self._matrices[key] = Matrix(weight, columns, quantised=quantised, arena=self._arena)
        return self._matrices[key]

    def _floats(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is not None:
            self._kept.append(tensor := tensor.float().contiguous())
        return tensor
