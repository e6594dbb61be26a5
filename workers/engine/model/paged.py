"""Runs a transformers model over one packed batch, with our attention in place of its own."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from scaffold.workers.engine.model.attention import Kernel, SoftmaxSettings
from scaffold.workers.engine.model.plan import Planner
from scaffold.workers.engine.model.twin import set_attention
from scaffold.workers.engine.scheduling.batch import Batch
from scaffold.workers.engine.scheduling.prefix_tree import PAGE
from scaffold.workers.engine.scheduling.sequence import Unsupported
from scaffold.workers.engine.transfers import send

_NAME = "scaffold_paged"
_CACHE_LINE = 64

# What models hand their attention function that does not change its result.
_HARMLESS = {"dropout", "position_ids", "use_cache", "cache_position", "logits_to_keep"}


@dataclass(frozen=True)
class Layer:
    """What one attention call is seen to need. A sharded model's config would mislead."""

    key_heads: int
    group: int  # Query heads for each key head.
    width: int  # Of a key and a value together.
    window: int
    dtype: torch.dtype
    device: torch.device

    @property
    def kind(self) -> tuple[int, int, torch.device]:
        """Layers of one kind share a plan."""
        return self.window, self.group, self.device

    @property
    def bytes_per_token(self) -> int:
        return self.key_heads * self.width * self.dtype.itemsize


class Attend(Protocol):
    """Stands in for each attention of one forward pass, in order. Shapes are as in `Kernel`."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int, softmax: SoftmaxSettings
    ) -> Tensor: ...


class PagedModel:
    """A twin with a KV pool. Call `allocate` before the first batch."""

    def __init__(self, twin: Any, kernel: type[Kernel]) -> None:
        set_attention(twin, _NAME)
        self.twin = twin
        self.kernel = kernel
        self.device: torch.device = twin.device
        # Over several devices, the last hidden states are not where the inputs are.
        self._spread = len({weight.device for weight in twin.parameters()}) > 1
        self.layers = self._survey()
        self.pools: list[Tensor] = []
        self._planners = {layer.kind: Planner(layer.window) for layer in self.layers}

    def allocate(self, pages: int) -> None:
        self.pools = []  # The old ones go first.
        slots = (pages + 1) * PAGE
        self.pools = [_empty_pool(slots, layer) for layer in self.layers]

    def __call__(self, batch: Batch) -> Tensor:
        """The logits of the batch's outputs. They may last only until the next call."""
        return self._logits_of(batch)

    def _logits_of(self, batch: Batch) -> Tensor:
        kernels: dict[tuple[int, int, torch.device], Kernel] = {}
        layers = zip(self.layers, self.pools, strict=True)

        def attend(
            query: Tensor, key: Tensor, value: Tensor, window: int, softmax: SoftmaxSettings
        ) -> Tensor:
            layer, pool = next(layers)
            kind = layer.kind
            if kind not in kernels:
                plan = self._planners[kind].plan(batch, self.kernel.tile(layer.group))
                kernels[kind] = self.kernel(plan, layer.device)
            return kernels[kind](query, key, value, pool, softmax)

        # Some models cannot be asked for no logits at all.
        inputs = [batch.tokens, batch.positions, batch.outputs or [0]]
        sent = send(np.concatenate(inputs, dtype=np.int64), self.device)
        tokens, positions, outputs = sent.split([len(each) for each in inputs])
        if batch.fed is not None:
            tokens[: len(batch.fed)] = batch.fed
        return self.forward(tokens, positions, outputs, attend)

    def forward(self, tokens: Tensor, positions: Tensor, outputs: Tensor, attend: Attend) -> Tensor:
        result = self.twin(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=outputs.cpu() if self._spread else outputs,
            scaffold_attend=attend,
        )
        logits: Tensor = result.logits[0]
        return logits

    def _survey(self) -> list[Layer]:
        layers = []

        def note(
            query: Tensor, key: Tensor, value: Tensor, window: int, softmax: SoftmaxSettings
        ) -> Tensor:
            (rows, heads, size), key_heads, value_size = query.shape, key.shape[1], value.shape[2]
            shape = (key_heads, heads // key_heads, size + value_size)
            layers.append(Layer(*shape, window, value.dtype, value.device))
            return value.new_zeros(rows, heads, value_size)

        two = torch.arange(2, device=self.device)
        if len(self.forward(two, two, two[1:], note)) != 1:
            raise Unsupported("it ignores logits_to_keep")
        if not layers:
            raise Unsupported("it does not use transformers' attention interface")
        return layers


def _empty_pool(slots: int, layer: Layer) -> Tensor:
    shape = (slots, layer.key_heads, layer.width)
    if layer.device.type != "cpu":
        return torch.zeros(shape, dtype=layer.dtype, device=layer.device)
    # NumPy's zeros take memory only where they are written, so the cache grows as it is used.
    size = slots * layer.bytes_per_token
    data = np.zeros(size + _CACHE_LINE, np.uint8)
    aligned = data[-data.ctypes.data % _CACHE_LINE :][:size]
    return torch.from_numpy(aligned).view(layer.dtype).view(shape)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaffold_attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if scaffold_attend is None:
        raise Unsupported("it does not pass keyword arguments on to its attention")
    if attention_mask is not None:
        raise Unsupported("it builds an attention mask of its own")
    for name in others.keys() - _HARMLESS:
        if others[name] is not None and not name.startswith(("output_", "return_")):
            raise Unsupported(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    softmax = SoftmaxSettings(scale, softcap or 0.0, s_aux)
    return scaffold_attend(query, key, value, sliding_window or 0, softmax)[None], None


AttentionInterface.register(_NAME, _attention)
