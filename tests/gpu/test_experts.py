"""The grouped product against its twin, and experts that use it against transformers' own."""

import pytest
import torch

from scaffold.workers.engine.gpu.experts import grouped_linear, route
from tests.gpu import twins
from tests.gpu.support import (
    STEM,
    TOLERANCES,
    assert_close,
    assert_same_logits,
    batch_of,
    both,
    normal_maker,
    watch_replays,
)
from tests.models import tiny_model


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("tokens", "stored_transposed"), [(3, True), (70, False)])
def test_the_grouped_product_matches(device, dtype, tokens, stored_transposed):
    """Expert 0 takes every token and expert 2 takes none. There is no expert 4."""
    normal = normal_maker(device, dtype)
    choices = torch.tensor([[(1, 3, 4)[token % 3], 0] for token in range(tokens)], device=device)
    x, weights, bias = normal(tokens, 140) / 12, normal(4, 140, 70), normal(4, 70)
    if not stored_transposed:
        weights, bias = weights.mT.contiguous().mT, None
    arguments = (x, weights, bias, route(choices, 4))
    got = grouped_linear(*arguments)
    assert_close(got, twins.grouped_linear(*arguments))
    assert_close(got[2], x[1].double() @ weights[3].double() + (0 if bias is None else bias[3]))
    assert not got[4].any()


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_experts_run_from_graphs(device, logged, architecture):
    shape = {"num_hidden_layers": 1, "layer_types": None, "num_key_value_heads": 1}
    model = tiny_model(architecture, intermediate_size=32, **shape).to(device)
    model.set_experts_implementation("eager")
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_()
    tuned, plain = both(model, buckets=(4,))
    replayed = watch_replays(tuned)
    assert_same_logits(tuned, plain, [batch_of((STEM[:3], 3))])
    assert (replayed, logged()) == ([4], [])
    assert model.config._experts_implementation == "eager"
