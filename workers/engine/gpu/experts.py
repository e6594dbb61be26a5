"""A mixture of experts that reads nothing on the host, so that a CUDA graph can hold it.

torch's grouped product loops over the experts on the host, except in bfloat16 on a few GPUs, and
transformers' batched one copies an expert for each token. Here each choice of an expert by a token
is a row. The rows are sorted by expert on the device, and a Triton program finds its own there.
"""

# mypy: allow-untyped-decorators

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from scaffold.workers.engine.gpu.tiles import expert_tiles

_NAME = "scaffold_grouped"
_COLUMNS = 64


class Routes(NamedTuple):
    """Expert e has the rows order[bounds[e]:bounds[e + 1]]."""

    order: Tensor
    bounds: Tensor


def use_grouped_experts(twin: Any) -> None:
    """For a twin with plain weights. It changes only experts that use transformers' interface."""
    for module in twin.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate"):
            module.config._experts_implementation = _NAME


def route(choices: Tensor, experts: int) -> Routes:
    ranked, order = choices.flatten().sort()
    each = torch.arange(experts + 1, dtype=ranked.dtype, device=ranked.device)
    return Routes(order, torch.searchsorted(ranked, each))


def grouped_linear(x: Tensor, weights: Tensor, bias: Tensor | None, routes: Routes) -> Tensor:
    """`weights` is [experts, inputs, outputs]. Consecutive rows share an input if `x` has fewer.

    A row that chose no expert comes out as zeros.
    """
    rows, (experts, inputs, outputs) = len(routes.order), weights.shape
    result = x.new_zeros(rows, outputs)
    with torch.cuda.device_of(x):  # Triton launches on the current device.
        grouped_product[triton.cdiv(outputs, _COLUMNS), experts](
            *(x.contiguous(), weights, None if bias is None else bias.contiguous(), result),
            *routes,
            *weights.stride(),
            REPEATS=rows // len(x),
            INPUTS=inputs,
            OUTPUTS=outputs,
            COLUMNS=_COLUMNS,
            **expert_tiles(weights, rows / experts).arguments,
        )
    return result


@triton.jit
def grouped_product(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    EXPERT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    REPEATS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (OUTPUTS / COLUMNS, experts). An expert with no rows reads no weights."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    expert = tl.program_id(1).to(tl.int64)
    own = weights + expert * EXPERT_STRIDE + column * OUTPUT_STRIDE
    end = tl.load(bounds + expert + 1)
    for start in range(tl.load(bounds + expert), end, HEIGHT):
        nth = start + tl.arange(0, HEIGHT)[:, None]
        row = tl.load(order + nth, nth < end, 0)
        source = x + row // REPEATS * INPUTS
        total = tl.full([HEIGHT, COLUMNS], 0.0, tl.float32)
        for done in range(0, INPUTS, STEP):
            depth = done + tl.arange(0, STEP)
            across, down = depth[None, :], depth[:, None]
            some = tl.load(source + across, across < INPUTS, 0.0)
            tile = tl.load(own + down * INPUT_STRIDE, (down < INPUTS) & (column < OUTPUTS), 0.0)
            total = tl.dot(some.to(tile.dtype), tile, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + column, column < OUTPUTS, 0.0).to(tl.float32)
        tl.store(result + row * OUTPUTS + column, total, (nth < end) & (column < OUTPUTS))


def _experts_forward(module: Any, hidden: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """`choices` and `shares` are [tokens, experts for each token]."""
    routes = route(choices, len(module.down_proj))

    def project(x: Tensor, name: str) -> Tensor:
        weights = getattr(module, name)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return grouped_linear(x, weights if module.is_transposed else weights.mT, bias, routes)

    if module.has_gate:
        inner = module._apply_gate(project(hidden, "gate_up_proj"))
    else:
        inner = module.act_fn(project(hidden, "up_proj"))
    results = project(inner, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results, choices.flatten())
    return (results.view(*choices.shape, -1) * shares[..., None]).sum(1).to(hidden.dtype)


ExpertsInterface.register(_NAME, _experts_forward)
