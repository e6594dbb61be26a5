"""Tiny random models give transformers' tokens, on the fast path or through the fallback."""

import copy
import threading

import pytest
import torch

from scaffold import ConfigError, ScoreTask
from scaffold.workers import LocalWorker
from tests.engine.support import (
    branching_prompts,
    generate,
    greedy,
    greedy_task,
    random_ids,
    reference,
    reference_logprobs,
    run_all,
    tiny_worker,
    wait_idle,
)
from tests.models import ARCHITECTURES, tiny_model

PROMPTS = branching_prompts()

SLOW = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "mamba": {"state_size": 4, "num_key_value_heads": None},
    "bloom": {"num_key_value_heads": None, "head_dim": None},
    "phi3": {
        "sliding_window": None,
        "original_max_position_embeddings": 20,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0] * 8,
            "long_factor": [4.0] * 8,
        },
    },
}


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == "scaffold"]


def assert_greedy(worker, model, prompts=PROMPTS, count=8):
    assert greedy(worker, prompts, count) == [reference(model, ids, count) for ids in prompts]


@pytest.mark.parametrize("kernels", ["tuned", "plain"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_fast_path(architecture, kernels, caplog, monkeypatch):
    monkeypatch.setenv("SCAFFOLD_KERNELS", kernels)
    model = tiny_model(architecture)
    with (
        torch.no_grad()
    ):  # Fresh norms are all ones and fresh biases all zeros, which hides faults.
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
    with tiny_worker(model) as worker:
        assert_greedy(worker, model)
        ids = PROMPTS[3]
        [score] = run_all(worker, [ScoreTask(prompt=ids[:10], continuation=ids[10:])])
    expected = reference_logprobs(model, ids)[range(9, len(ids) - 1), ids[10:]]
    assert [token.logprob for token in score.logprobs] == pytest.approx(expected, abs=1e-3)
    assert warnings(caplog) == []


@pytest.mark.parametrize("architecture", SLOW)
def test_the_fallback(architecture, caplog):
    model = tiny_model(architecture, **SLOW[architecture])
    with tiny_worker(model) as worker:
        assert_greedy(worker, model, count=5)
        ids = random_ids(5, 12)
        [score] = run_all(worker, [ScoreTask(prompt=ids[:8], continuation=ids[8:])])
        worker.update_weights()
        wait_idle(worker)
    expected = reference_logprobs(model, ids)[range(7, 11), ids[8:]].sum().item()
    assert score.total == pytest.approx(expected, abs=1e-3)
    [warning] = warnings(caplog)
    assert "slower path" in warning


def test_the_fallback_batches_and_prefills_samples_once():
    model = tiny_model("lfm2", **SLOW["lfm2"])
    shapes = []
    model.lm_head.register_forward_hook(lambda _, inputs, __: shapes.append(len(inputs[0])))
    with tiny_worker(model) as worker:
        shapes.clear()
        greedy(worker, [PROMPTS[0]] * 4 + [PROMPTS[2]], 3)
        assert shapes == [2, 5, 5]
        assert worker.stats().prefilled_tokens == len(PROMPTS[0]) + len(PROMPTS[2])


def test_the_fallback_keeps_batching_as_sequences_end():
    model, passes = tiny_model("lfm2", **SLOW["lfm2"]), []
    model.lm_head.register_forward_hook(lambda *_: passes.append(None))
    tasks = [greedy_task(random_ids(n, 5), 4 + n * 7 % 20) for n in range(48)]
    with tiny_worker(model, max_batch_size=16) as worker:
        passes.clear()
        run_all(worker, tasks)
        assert worker.stats().generated_tokens / len(passes) > 4


def test_longrope_past_its_short_context():
    model, ids = tiny_model("phi3", **SLOW["phi3"]), random_ids(0, 17)
    with tiny_worker(model) as worker:
        [tokens, same] = greedy(worker, [ids, ids], 8)
    afresh = [reference_logprobs(model, ids + tokens[:n])[-1].argmax().item() for n in range(8)]
    assert tokens == same == afresh


def test_chunked_attention_is_not_padded():
    chunks = {"attention_chunk_size": 48, "floor_scale": 48, "no_rope_layers": [1, 0]}
    model = tiny_model("llama4_text", num_local_experts=2, intermediate_size_mlp=64, **chunks)
    with tiny_worker(model) as worker:
        assert_greedy(worker, model)


def test_a_lora_adapter(caplog):
    from peft import LoraConfig, get_peft_model

    base = tiny_model()
    before = reference(base, PROMPTS[0], 8)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert reference(model.eval(), PROMPTS[0], 8) != before
    with tiny_worker(model) as worker:
        assert_greedy(worker, model)
        adapted = worker.fingerprint
        with model.disable_adapter(), tiny_worker(model) as without:
            assert greedy(without, PROMPTS[:1], 8) == [before]
            assert without.fingerprint != adapted
    assert warnings(caplog) == []


def test_a_hook_keeps_its_owner():
    class Counter:
        def __init__(self):
            self.lock, self.calls = threading.Lock(), 0

        def hook(self, *_):
            self.calls += 1

    model, counter = tiny_model(), Counter()
    model.lm_head.register_forward_hook(counter.hook)
    with tiny_worker(model) as worker:
        counter.calls = 0
        greedy(worker, PROMPTS[:1], 3)
    assert counter.calls == 3


def test_a_quantised_model(tiny_folder, caplog):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32, **options)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    ids = PROMPTS[0]
    with LocalWorker(tiny_folder, device="cpu", dtype="float32", model_kwargs=options) as worker:
        [score] = run_all(worker, [ScoreTask(prompt=ids[:50], continuation=ids[50:])])
        assert len(greedy(worker, [ids], 4)[0]) == 4
    expected = reference_logprobs(model, ids)[range(49, 69), ids[50:]].sum().item()
    assert score.total == pytest.approx(expected, rel=0.01)
    assert warnings(caplog) == []


def test_the_users_model_is_left_as_it_was():
    model = tiny_model(attention_dropout=0.5).train()
    modules, config = list(model.modules()), model.config.to_dict()
    weights = copy.deepcopy(model.state_dict())
    with tiny_worker(model) as worker:
        [tokens] = greedy(worker, [PROMPTS[0]], 8)
        assert list(model.modules()) == modules
        assert all(module.training for module in modules)
        assert (model.config.to_dict(), model.config._attn_implementation) == (config, "eager")
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
        ids = torch.tensor([PROMPTS[0]])
        model(ids, labels=ids).loss.backward()
        assert all(weight.grad is not None for weight in model.parameters())
        assert tokens == reference(model.eval(), PROMPTS[0], 8)


def test_a_loaded_model_is_not_converted():
    with pytest.raises(ConfigError, match="used as it is"):
        tiny_worker(dtype="bfloat16")


def test_bfloat16_is_close(caplog):
    model, ids = tiny_model().bfloat16(), PROMPTS[0]
    with tiny_worker(model) as worker:
        [score] = run_all(worker, [ScoreTask(prompt=ids[:10], continuation=ids[10:])])
    expected = reference_logprobs(model.float(), ids)[range(9, 69), ids[10:]]
    assert [token.logprob for token in score.logprobs] == pytest.approx(expected, abs=0.4)
    assert warnings(caplog) == []


def test_yarn_lengthens_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    model = tiny_model(max_position_embeddings=64, rope_parameters=yarn | {"rope_theta": 1e4})
    ids = random_ids(0, 119)
    with tiny_worker(model) as worker:
        assert greedy(worker, [ids], 4) == [reference(model, ids, 4)]
        with pytest.raises(ConfigError, match="context of 256"):
            generate(worker, ids * 3)
