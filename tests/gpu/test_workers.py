"""Whole workers on the GPU's path. Without a GPU, the plain twins stand in for the kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from scaffold import ScoreTask
from scaffold.workers.engine import build
from scaffold.workers.engine.gpu import model as gpu
from scaffold.workers.engine.gpu.fused import FusedModel
from scaffold.workers.engine.gpu.graphs import GraphedModel
from tests.engine.support import branching_prompts, greedy, reference, run_all, tiny_worker
from tests.gpu.support import watch_replays
from tests.models import ARCHITECTURES, tiny_model

PROMPTS = branching_prompts()
FUSED = {"llama", "qwen2", "qwen3", "mistral", "phi3", "granite"}


@pytest.fixture
def built(quick_device, monkeypatch):
    """The tuned models that workers make. Without a warning, they are the ones in use."""
    models, gpu_model = [], gpu.gpu_model

    def note(model, owned):
        models.append(gpu_model(model, owned))
        return models[-1]

    monkeypatch.setattr(gpu, "gpu_model", note)
    if quick_device.type == "cpu":
        monkeypatch.setattr(build, "_tuned_model", note)
        monkeypatch.setattr(GraphedModel, "buckets", (4, 8, 48))
    return models


def small_worker(model, **options):
    return tiny_worker(model, kv_cache_tokens=4096, **options)


def expected(model, count=12):
    return [reference(model, ids, count) for ids in PROMPTS]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_tokens_equal_transformers(quick_device, built, logged, architecture):
    # With a pad token, GPT-2 looks for it in the input, on the host.
    model = tiny_model(architecture, pad_token_id=257 if architecture != "gpt2" else None)
    model.to(quick_device)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with small_worker(model) as worker:
        replayed = watch_replays(built[0])
        assert greedy(worker, PROMPTS, 12) == expected(model)
    assert isinstance(built[0], FusedModel) == (architecture in FUSED)
    assert logged() == []
    assert len(replayed) >= 11
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_half_precision_is_close(quick_device, built, logged, architecture, dtype):
    model, ids = tiny_model(architecture).to(quick_device, dtype), PROMPTS[0]
    with small_worker(model) as worker:
        [score] = run_all(worker, [ScoreTask(prompt=ids[:10], continuation=ids[10:])])
    logits = model.float()(torch.tensor([ids], device=quick_device)).logits[0]
    logprobs = logits.log_softmax(1).cpu()
    got = torch.tensor([token.logprob for token in score.logprobs])
    # The median, since rounding may send a token to other experts.
    assert (got - logprobs[range(9, len(ids) - 1), ids[10:]]).abs().median() < 0.1
    assert built[0].graphs
    assert logged() == []


@pytest.mark.parametrize("by_name", [True, False], ids=["by name", "an object"])
def test_new_weights_reach_the_graphs(quick_device, built, logged, tiny_folder, by_name):
    other = tiny_model(seed=1).to(quick_device)
    model = tiny_folder if by_name else tiny_model().to(quick_device)
    with small_worker(model, device=quick_device, dtype="float32") as worker:
        greedy(worker, PROMPTS, 2)
        worker.update_weights(other.state_dict())
        replayed = watch_replays(built[-1])
        assert greedy(worker, PROMPTS, 12) == expected(other)
    before, after = (model._decoder.layers[0].qkv.parts for model in built)
    assert len(after) == (1 if by_name else 3)
    assert after[0].weight.data_ptr() == before[0].weight.data_ptr()
    assert replayed
    assert logged() == []


def test_a_second_worker_starts_while_the_first_runs(quick_device, built, logged):
    one, other = tiny_model().to(quick_device), tiny_model("qwen3").to(quick_device)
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
