"""What only a GPU can show. `make gpu-check` runs these."""

import pytest
import torch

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
