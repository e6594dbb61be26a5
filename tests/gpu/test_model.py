"""The GPU model's tables, padding and fixed buffers, and when it does without graphs."""

import copy
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch

from scaffold.workers.engine.gpu import graphs as gpu_graphs
from scaffold.workers.engine.gpu import model as gpu
from scaffold.workers.engine.gpu.capture import HostReads
from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.scheduling.prefix_tree import ZERO_SLOT
from tests.gpu.support import ALONE, CHUNK, DECODE, PREFILL, assert_same_logits, both, watch_replays
from tests.models import tiny_model

ONE_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}  # The interpreter is slow.
SMALL = ONE_HEAD | {"num_hidden_layers": 1}


@pytest.mark.parametrize(("architecture", "shape"), [("gemma2", ONE_HEAD), ("qwen3", SMALL)])
def test_steps_are_padded_to_a_bucket_or_run_eagerly(device, logged, architecture, shape):
    tuned, plain = both(tiny_model(architecture, **shape).to(device), buckets=(1, 4))
    replayed = watch_replays(tuned)
    assert_same_logits(tuned, plain, [PREFILL, DECODE, CHUNK, ALONE])
    assert replayed == [4, 4, 1]
    assert not any(pool[ZERO_SLOT].any() for pool in tuned.pools)
    assert logged() == []


@pytest.mark.parametrize("architecture", ["gemma3_text", "qwen2"])
def test_graphs_equal_eager_steps(quick_device, architecture):
    model = tiny_model(architecture).to(quick_device)
    (graphed, _), (eager, _) = both(model, buckets=(1, 4, 48)), both(model, buckets=())
    replayed = watch_replays(graphed)
    assert_same_logits(graphed, eager, [PREFILL, DECODE, ALONE])
    assert replayed == [48, 4, 1]


@pytest.mark.parametrize("buckets", [(), (4,)], ids=["eager", "graph"])
def test_a_step_takes_tokens_from_the_device_and_never_waits_for_it(device, buckets):
    tuned, plain = both(tiny_model(**SMALL).to(device), buckets)
    plain(PREFILL)
    tuned.pools[0].copy_(plain.pools[0])
    fed = torch.tensor(DECODE.tokens[:2], device=device)
    batch = replace(DECODE, tokens=[0, 0, DECODE.tokens[2]], fed=fed)
    with HostReads() as reads, no_waiting(device):
        logits = tuned(batch)
    assert not reads.found
    torch.testing.assert_close(logits, plain(DECODE), rtol=1e-4, atol=1e-4)


@contextmanager
def no_waiting(device):
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def test_a_plan_too_large_for_its_graph_runs_eagerly(device, monkeypatch):
    monkeypatch.setattr(gpu_graphs, "_BRANCHINGS", 0)
    monkeypatch.setattr(gpu_graphs, "_cuts", lambda rows: 1)  # Room for one part a row.
    tuned, plain = both(tiny_model(**SMALL).to(device), buckets=(1, 4))
    for pool, other in zip(tuned.pools, plain.pools, strict=True):
        other.copy_(pool)
    replayed = watch_replays(tuned)
    assert_same_logits(tuned, plain, [DECODE, ALONE])
    assert replayed == [1]


def test_graphs_follow_a_new_pool(device):
    tuned, plain = both(tiny_model(**SMALL).to(device), buckets=(2,))
    tuned.allocate(8)
    replayed = watch_replays(tuned)
    assert_same_logits(tuned, plain, [CHUNK])
    assert replayed == [2]
    torch.testing.assert_close(tuned.pools[0][70:72], plain.pools[0][70:72])


def refuse(work):
    raise RuntimeError("operation not permitted when stream is capturing")


def ignore_the_table(work):
    work()
    return lambda: None


@pytest.mark.parametrize(
    ("capture", "cause"), [(refuse, "not permitted"), (ignore_the_table, "other logits")]
)
def test_a_bad_capture_costs_the_graphs_and_one_warning(
    device, monkeypatch, logged, capture, cause
):
    monkeypatch.setattr(gpu_graphs, "capturing", lambda _: nullcontext(capture))
    model = tiny_model(**SMALL).to(device)
    both(model, buckets=(2,))
    tuned, plain = both(model, buckets=(2,))  # As after an update of the weights.
    assert tuned.graphs == {}
    assert_same_logits(tuned, plain, [CHUNK])
    [warning] = logged()
    assert cause in warning


def test_an_offloaded_model_runs_without_graphs(device, tmp_path):
    from accelerate import dispatch_model

    model = tiny_model(**SMALL)
    plain = PagedModel(copy.deepcopy(model).to(device), PlainKernel)
    places = {"model": device.index if device.type == "cuda" else "cpu", "lm_head": "disk"}
    tuned = gpu.gpu_model(dispatch_model(model, places, offload_dir=tmp_path), owned=True)
    assert (type(tuned), tuned.kernel) == (PagedModel, gpu.TritonKernel)
    for each in (tuned, plain):
        each.allocate(4)
    assert_same_logits(tuned, plain, [CHUNK])


def dynamic_rope():
    return tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0})


def quantised():
    model = tiny_model()
    model.is_quantized = True
    return model


def packed():
    class Packed(torch.nn.Parameter):
        pass

    model = tiny_model()
    model.lm_head.weight = Packed(model.lm_head.weight.data)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (dynamic_rope, "waits for the GPU"),
        (quantised, "quantised"),
        (packed, "sharded or packed"),
    ],
    ids=["dynamic rope", "quantised", "packed"],
)
def test_what_cannot_be_captured_is_known_beforehand(device, make, reason):
    model = gpu.gpu_model(make().to(device), owned=False)
    assert model.buckets == ()
    assert reason in gpu.why_no_graphs(model)
