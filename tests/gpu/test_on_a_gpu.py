"""What only a GPU can show. `make gpu-check` runs these."""

from dataclasses import replace

import pytest
import torch

from scaffold.workers.engine.sampling.sampler import Draw, Penalties, Sampling, sample
from tests.engine.support import branching_prompts, greedy, reference, tiny_worker
from tests.gpu.support import both
from tests.models import tiny_model

pytestmark = pytest.mark.gpu

PROMPTS = branching_prompts()


def test_a_failed_capture_leaves_cuda_usable(device, logged):
    model = tiny_model().to(device)
    model.lm_head.register_forward_hook(lambda *_: torch.cuda.current_stream().synchronize())
    with tiny_worker(model, kv_cache_tokens=4096) as worker:
        assert greedy(worker, PROMPTS, 12) == [reference(model, ids, 12) for ids in PROMPTS]
    [warning] = logged()
    assert "without CUDA graphs" in warning
    assert torch.randn(8, device=device).isfinite().all()
    torch.cuda.empty_cache()
    assert both(tiny_model().to(device), buckets=(4,))[0].graphs.keys() == {4}


def test_sampling_on_the_device_draws_the_same_tokens(device):
    logits = torch.randn(40, 5000, generator=torch.Generator().manual_seed(0)) * 3
    settings = [
        Sampling(temperature=0),
        Sampling(temperature=0.8, logprobs=2),
        Sampling(top_k=20),
        Sampling(top_p=0.9),
        Sampling(min_p=0.1),
    ]
    draws = [Draw(row, row, replace(settings[row % 5], seed=row)) for row in range(40)]
    penalties = Penalties(1.5, 0.5, 0.5, counts={})
    penalties.note(int(logits[0].argmax()))
    draws[0] = draws[0]._replace(penalties=penalties)
    draws[1] = draws[1]._replace(allowed=torch.arange(5000) % 7 == 0)
    on_host, on_device = sample(logits, draws), sample(logits.to(device), draws)
    assert [drawn.token for drawn in on_device] == [drawn.token for drawn in on_host]
    assert on_device[1].logprob == pytest.approx(on_host[1].logprob, abs=1e-4)
