"""The tuned model on CUDA: Triton attention, with CUDA graphs where the model allows them."""

from typing import Any

import torch
from torch import Tensor

from scaffold.core.loop import logger
from scaffold.workers.engine.gpu.attention import TritonKernel
from scaffold.workers.engine.gpu.capture import HostReads
from scaffold.workers.engine.gpu.graphs import GraphedModel
from scaffold.workers.engine.model.attention import Scoring
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin


def gpu_model(model: Any) -> PagedModel:
    twin = make_twin(model)
    if len({tensor.device for tensor in twin.parameters()}) > 1:  # Spread out, or offloaded.
        return PagedModel(twin, TritonKernel)
    graphed = GraphedModel(twin)
    if reason := why_no_graphs(graphed):
        logger.info("%s runs without CUDA graphs, since %s.", type(model).__name__, reason)
        graphed.buckets = ()
    return graphed


def why_no_graphs(model: PagedModel) -> str | None:
    """A capture that fails is hard on torch, so what is known to fail is not tried."""
    twin = model.twin
    if getattr(twin, "is_quantized", False):
        return "it is quantised"
    if any(type(weight) is not torch.nn.Parameter for weight in twin.parameters()):
        return "its weights are sharded or packed"

    def skip(query: Tensor, key: Tensor, value: Tensor, window: int, scoring: Scoring) -> Tensor:
        return value.new_zeros(*query.shape[:2], value.shape[2])

    two = torch.arange(2, device=model.device)
    with HostReads() as reads:
        model.forward(two, two, two, skip)
    return f"it waits for the GPU in {min(reads.found)}" if reads.found else None
