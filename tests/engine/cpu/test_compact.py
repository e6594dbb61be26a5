"""A model that the engine loads is held once, in as few bytes as lose nothing, or in int8."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from scaffold import ConfigError, ScoreTask
from scaffold.workers import LocalWorker
from scaffold.workers.engine.cpu.compact import PackedWeight
from scaffold.workers.engine.cpu.matrix import Kind, Matrix
from scaffold.workers.engine.cpu.step import NativeModel
from scaffold.workers.engine.loading import load_model
from scaffold.workers.engine.options import Options
from tests.engine.cpu.builds import built
from tests.engine.decoders import tiny_decoder
from tests.engine.support import (
    branching_prompts,
    greedy,
    reference,
    reference_logprobs,
    run_all,
    tiny_worker,
)
from tests.models import byte_tokenizer, tiny_model

IDS = branching_prompts()[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A bf16 checkpoint, with biases and a tied head."""
    built(torch.float32)
    folder = tmp_path_factory.mktemp("bf16")
    tiny_decoder("qwen2", tie_word_embeddings=True).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def in_fp32(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def local(folder, **options):
    return LocalWorker(folder, **{"device": "cpu", "dtype": "float32"} | options)


def logprobs(worker):
    [score] = run_all(worker, [ScoreTask(prompt=IDS[:1], continuation=IDS[1:])])
    return torch.tensor([token.logprob for token in score.logprobs])


def expected_logprobs(model):
    return reference_logprobs(model, IDS)[range(len(IDS) - 1), IDS[1:]]


@pytest.mark.parametrize("shape", [(1, 1), (33, 7), (300, 4099)])
def test_packing_loses_nothing_and_quantising_half_a_step(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for values, kind in [(weight, Kind.WIDE), (weight.bfloat16().float(), Kind.HALVED)]:
        matrix = Matrix(values, 16)
        assert matrix.kind == kind
        assert torch.equal(torch.cat(list(matrix.chunks())).float(), values)
        assert torch.equal(
            matrix.rows(torch.tensor([[shape[0] - 1, 0]]))[0].float(), values[[-1, 0]]
        )
    weight[0, :64] = 0
    rounded = torch.cat(list(Matrix(weight, 16, quantised=True).chunks()))
    for got, given in zip(rounded.split(64, 1), weight.split(64, 1), strict=True):
        assert ((got - given).abs() <= given.abs().amax(1, True) / 254 * 1.001).all()


@pytest.mark.parametrize(("quantization", "bytes_a_weight"), [(None, 2), ("int8", 17 / 16)])
def test_a_bf16_checkpoint_is_held_once_and_never_widened(folder, quantization, bytes_a_weight):
    loading = {"device": "cpu", "dtype": "float32"}
    model = load_model(Options(folder, loading, quantization=quantization)).model
    packed = {each for each in model.state_dict().values() if isinstance(each, PackedWeight)}
    shapes = [each.shape for each in in_fp32(folder).parameters() if each.ndim == 2]
    panel = built(torch.float32).panel_columns()  # The last one is filled up.
    head, *layers = (-(-rows // panel) * panel * inputs for rows, inputs in shapes)
    assert sum(each.nbytes for each in packed) == pytest.approx(
        2 * head + sum(layers) * bytes_a_weight, rel=0.03
    )
    assert {(weight.ndim, weight.dtype) for weight in model.parameters()} == {(1, torch.float32)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_fingerprint_is_that_of_the_ordinary_weights(folder, dtype, monkeypatch):
    with local(folder, dtype=dtype) as packed, local(folder, dtype=dtype, quantization="int8") as q:
        monkeypatch.setenv("SCAFFOLD_KERNELS", "plain")
        with local(folder, dtype=dtype) as plain:
            assert packed.fingerprint == plain.fingerprint != q.fingerprint


def test_fp32_equals_transformers_before_and_after_an_update(folder, caplog):
    model = in_fp32(folder)
    with local(folder) as worker:
        assert greedy(worker, [IDS], 8) == [reference(model, IDS, 8)]
        changed = {n: w * 1.1 for n, w in model.state_dict().items() if "0.self_attn.k_" in n}
        worker.update_weights(changed)  # These no longer fit bf16, as their neighbours do.
        model.load_state_dict(changed, strict=False)
        torch.testing.assert_close(logprobs(worker), expected_logprobs(model), atol=1e-3, rtol=0)
    assert not caplog.records


def test_fp32_tensors_among_bf16_ones_are_not_rounded(folder, tmp_path):
    model = in_fp32(folder).bfloat16()
    model.model.norm.weight.data = torch.full([64], 1.0039)
    model.save_pretrained(tmp_path)
    with local(tmp_path, tokenizer=folder) as worker:
        expected = expected_logprobs(in_fp32(tmp_path))
        torch.testing.assert_close(logprobs(worker), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("named", [True, False], ids=["by name", "the user's object"])
def test_int8_is_close_and_takes_new_weights(folder, named):
    old, new = in_fp32(folder), tiny_decoder("qwen2", tie_word_embeddings=True, seed=1)
    with local(folder if named else old, tokenizer=folder, quantization="int8") as worker:
        assert 1e-3 < (logprobs(worker) - expected_logprobs(old)).abs().mean() < 0.08
        before = worker.fingerprint
        worker.update_weights(new.state_dict())
        assert 1e-3 < (logprobs(worker) - expected_logprobs(new)).abs().mean() < 0.08
        assert worker.fingerprint != before


def test_int8_is_refused_where_it_cannot_be_had(folder, monkeypatch):
    for make, cause in [
        (lambda: local(folder, quantization="int4"), "must be 'int8'"),
        (lambda: local(folder, quantization="int8", dtype="float16"), "float32 or bfloat16"),
        (lambda: local(folder, quantization="int8", device="meta"), "it is for CPUs"),
        (lambda: tiny_worker(tiny_model("gpt2"), quantization="int8"), "types: granite, llama"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            make()
    monkeypatch.setenv("SCAFFOLD_KERNELS", "plain")
    with pytest.raises(ConfigError, match="SCAFFOLD_KERNELS=plain"):
        local(folder, quantization="int8")


def test_a_wrong_step_is_caught_at_start_up(folder, monkeypatch, caplog):
    right = NativeModel.__call__
    monkeypatch.setattr(NativeModel, "__call__", lambda *arguments: right(*arguments).flip(1))
    with local(folder) as worker:
        assert greedy(worker, [IDS], 4) == [reference(in_fp32(folder), IDS, 4)]
    [record] = caplog.records
    assert "without the tuned kernels, since its logits are off" in record.message
    with pytest.raises(ConfigError, match="cannot be quantised: its logits are off"):
        local(folder, quantization="int8")
