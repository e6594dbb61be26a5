"""The GPU model's tables, padding and fixed buffers, and when it does without graphs."""

import copy
from array import array
from contextlib import nullcontext

import pytest
import torch

from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin
from scaffold.workers.engine.scheduling.batch import Batch, Span
from scaffold.workers.engine.scheduling.prefix_tree import PAGE, ZERO_SLOT
from tests.models import tiny_model

gpu_graphs = pytest.importorskip("scaffold.workers.engine.gpu.graphs")
gpu = pytest.importorskip("scaffold.workers.engine.gpu.model")

ONE_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}  # The interpreter is slow.
SMALL = ONE_HEAD | {"num_hidden_layers": 1}


def batch_of(*texts):
    """A text is its slots, and how many of the last are new. Its last logits are wanted."""
    batch = Batch()
    for slots, new in texts:
        rows = len(batch.tokens)
        batch.spans.append(Span(rows, rows + new, array("i", slots)))
        batch.tokens += [slot * 7 % 256 for slot in slots[-new:]]
        batch.positions += range(len(slots) - new, len(slots))
        batch.writes += slots[-new:]
        batch.outputs.append(rows + new - 1)
    return batch


STEM = list(range(PAGE, PAGE + 30))
PREFILL = batch_of((STEM, 30), ([60, 61], 2))
DECODE = batch_of(([*STEM, 50], 1), ([*STEM, 51], 1), ([60, 61, 62], 1))
ALONE = batch_of(([*STEM, 50, 52], 1))
CHUNK = batch_of(([70, 71], 2))
CHUNK.outputs.clear()  # The middle of a prompt.


def both(model, buckets):
    tuned, plain = gpu.gpu_model(model), PagedModel(make_twin(model), PlainKernel)
    tuned.buckets = tuned.buckets and buckets
    for each in (tuned, plain):
        each.allocate(4)
    return tuned, plain


def assert_same_logits(tuned, plain, batches):
    for batch in batches:
        torch.testing.assert_close(tuned(batch), plain(batch), rtol=1e-4, atol=1e-4)


def watch_replays(model):
    replayed = []
    for rows, replay in model.graphs.items():
        model.graphs[rows] = lambda rows=rows, replay=replay: (replayed.append(rows), replay())
    return replayed


def test_steps_are_padded_to_a_bucket_or_run_eagerly(device, logged):
    tuned, plain = both(tiny_model("gemma2", **ONE_HEAD).to(device), buckets=(1, 4))
    replayed = watch_replays(tuned)
    assert_same_logits(tuned, plain, [PREFILL, DECODE, CHUNK, ALONE])
    assert replayed == [4, 4, 1]
    assert not any(pool[ZERO_SLOT].any() for pool in tuned.pools)
    assert logged() == []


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


def test_experts_with_sinks_run_without_graphs(device, logged):
    tuned, plain = both(tiny_model("gpt_oss", **ONE_HEAD).to(device), buckets=(2,))
    assert tuned.graphs == {}
    assert_same_logits(tuned, plain, [batch_of((STEM[:3], 3))])
    assert logged() == []


def test_an_offloaded_model_runs_without_graphs(device, tmp_path):
    from accelerate import dispatch_model

    model = tiny_model(**SMALL)
    plain = PagedModel(copy.deepcopy(model).to(device), PlainKernel)
    places = {"model": device.index if device.type == "cuda" else "cpu", "lm_head": "disk"}
    tuned = gpu.gpu_model(dispatch_model(model, places, offload_dir=tmp_path))
    assert (type(tuned), tuned.kernel) == (PagedModel, gpu.TritonKernel)
    for each in (tuned, plain):
        each.allocate(4)
    assert_same_logits(tuned, plain, [CHUNK])


def looping_experts():
    model = tiny_model("qwen3_moe")
    model.set_experts_implementation("eager")
    return model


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
        (looping_experts, "waits for the GPU"),
        (lambda: tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "waits"),
        (quantised, "quantised"),
        (packed, "sharded or packed"),
    ],
    ids=["experts", "dynamic rope", "quantised", "packed"],
)
def test_what_cannot_be_captured_is_known_beforehand(device, make, reason):
    model = gpu.gpu_model(make().to(device))
    assert model.buckets == ()
    assert reason in gpu.why_no_graphs(model)
