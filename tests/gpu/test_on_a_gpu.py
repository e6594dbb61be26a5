"""What only a GPU can show. `make gpu-check` runs these."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from scaffold import ScoreTask
from scaffold.workers.engine import build
from scaffold.workers.engine.sampling.sampler import Draw, Penalties, Sampling, sample
from tests.engine.support import branching_prompts, greedy, reference, run_all, tiny_worker
from tests.gpu.test_model import ALONE, DECODE, PREFILL, assert_same_logits, both, watch_replays
from tests.models import ARCHITECTURES, tiny_model

pytestmark = pytest.mark.gpu

PROMPTS = branching_prompts()
EXPERTS = {"qwen3_moe", "gpt_oss"}  # In float32, torch reads their routing on the host.


@pytest.fixture
def built(monkeypatch):
    """The tuned models that workers make. Without a warning, they are the ones in use."""
    models, tuned_model = [], build.tuned_model

    def note(*args):
        models.append(tuned_model(*args))
        return models[-1]

    monkeypatch.setattr(build, "tuned_model", note)
    return models


def small_worker(model):
    return tiny_worker(model, kv_cache_tokens=4096)


def expected(model, count=12):
    return [reference(model, ids, count) for ids in PROMPTS]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_tokens_equal_transformers(device, built, logged, architecture):
    # With a pad token, GPT-2 looks for it in the input, on the host.
    model = tiny_model(architecture, pad_token_id=257 if architecture != "gpt2" else None)
    model.to(device)
    with small_worker(model) as worker:
        replayed = watch_replays(built[0])
        assert greedy(worker, PROMPTS, 12) == expected(model)
    assert built[0].kernel.__name__ == "TritonKernel"
    assert logged() == []
    assert len(replayed) >= 11 or architecture in EXPERTS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_half_precision_is_close(device, logged, architecture, dtype):
    model, ids = tiny_model(architecture).to(device, dtype), PROMPTS[0]
    with small_worker(model) as worker:
        [score] = run_all(worker, [ScoreTask(prompt=ids[:10], continuation=ids[10:])])
    logprobs = model.float()(torch.tensor([ids], device=device)).logits[0].log_softmax(1).cpu()
    got = torch.tensor([token.logprob for token in score.logprobs])
    # The median, since rounding may send a token to other experts.
    assert (got - logprobs[range(9, len(ids) - 1), ids[10:]]).abs().median() < 0.1
    assert logged() == []


def test_graphs_equal_eager_steps(device):
    model = tiny_model("gemma3_text").to(device)
    (graphed, _), (eager, _) = both(model, buckets=(1, 4, 48)), both(model, buckets=())
    replayed = watch_replays(graphed)
    assert_same_logits(graphed, eager, [PREFILL, DECODE, ALONE])
    assert replayed == [48, 4, 1]


@pytest.mark.parametrize("buckets", [(), (4,)], ids=["eager", "graph"])
def test_a_step_never_waits_for_the_gpu(device, buckets):
    tuned, plain = both(tiny_model().to(device), buckets)
    assert_same_logits(tuned, plain, [PREFILL])
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = tuned(DECODE)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(logits, plain(DECODE), rtol=1e-4, atol=1e-4)


def test_a_failed_capture_leaves_cuda_usable(device, logged):
    model = tiny_model().to(device)
    model.lm_head.register_forward_hook(lambda *_: torch.cuda.current_stream().synchronize())
    with small_worker(model) as worker:
        assert greedy(worker, PROMPTS, 12) == expected(model)
    [warning] = logged()
    assert "without CUDA graphs" in warning
    assert torch.randn(8, device=device).isfinite().all()
    torch.cuda.empty_cache()
    assert both(tiny_model().to(device), buckets=(4,))[0].graphs.keys() == {4}


def test_new_weights_reach_the_graphs(device, built, logged):
    other = tiny_model(seed=1).to(device)
    with small_worker(tiny_model().to(device)) as worker:
        greedy(worker, PROMPTS, 2)
        worker.update_weights(other.state_dict())
        replayed = watch_replays(built[-1])
        assert greedy(worker, PROMPTS, 12) == expected(other)
    assert replayed
    assert logged() == []


def test_a_second_worker_starts_while_the_first_runs(device, built, logged):
    one, other = tiny_model().to(device), tiny_model("qwen3").to(device)
    wanted = [expected(one), expected(other)]

    def start_and_run():
        with small_worker(other) as second:
            return greedy(second, PROMPTS, 12)

    with small_worker(one) as first, ThreadPoolExecutor(1) as pool:
        started = pool.submit(start_and_run)
        while not started.done():
            assert greedy(first, PROMPTS, 12) == wanted[0]
        assert started.result() == wanted[1]
    assert [bool(model.graphs) for model in built] == [True, True]
    assert logged() == []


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
