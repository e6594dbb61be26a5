"""Picks the tuned model on CUDA: fused if it is described, and with graphs if it allows them."""

from typing import Any

import torch
from torch import Tensor

from scaffold.core.base.loop import logger
from scaffold.workers.engine.gpu.attention import TritonKernel
from scaffold.workers.engine.gpu.capture import HostReads
from scaffold.workers.engine.gpu.experts import use_grouped_experts
from scaffold.workers.engine.gpu.fused import FusedModel
from scaffold.workers.engine.gpu.graphs import GraphedModel
from scaffold.workers.engine.model.attention import SoftmaxSettings
from scaffold.workers.engine.model.families import join_projections, read_decoder
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin


def gpu_model(model: Any, owned: bool) -> PagedModel:
    """The engine owns a model that it loaded, and may move its weights about."""
    twin = make_twin(model)
    if owned:
        join_projections(twin, compact=True)
    if decoder := read_decoder(twin):
        return FusedModel(twin, decoder)
    if len({tensor.device for tensor in twin.parameters()}) > 1:  # Spread out, or offloaded.
        return PagedModel(twin, TritonKernel)
    if _why_not_plain(twin) is None:
        use_grouped_experts(twin)
    graphed = GraphedModel(twin)
    if reason := why_no_graphs(graphed):
        logger.info("%s runs without CUDA graphs, since %s.", type(model).__name__, reason)
        graphed.buckets = ()
    return graphed


def why_no_graphs(model: PagedModel) -> str | None:
    """A capture that fails is hard on torch, so what is known to fail is not tried."""
    if reason := _why_not_plain(model.twin):
        return reason

    def skip(
        query: Tensor, key: Tensor, value: Tensor, window: int, softmax: SoftmaxSettings
    ) -> Tensor:
        return value.new_zeros(*query.shape[:2], value.shape[2])

    two = torch.arange(2, device=model.device)
    with HostReads() as reads:
        model.forward(two, two, two, skip)
    return f"it waits for the GPU in {min(reads.found)}" if reads.found else None


def _why_not_plain(twin: Any) -> str | None:
    if getattr(twin, "is_quantized", False):
        return "it is quantised"
    if any(type(weight) is not torch.nn.Parameter for weight in twin.parameters()):
        return "its weights are sharded or packed"
    return None
