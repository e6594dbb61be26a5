"""A description computes what its model does, and a model that differs from it gets none."""

import functools
from array import array

import pytest
import torch
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.families import join_projections, read_decoder
from scaffold.workers.engine.model.plan import make_plan
from scaffold.workers.engine.model.twin import make_twin
from scaffold.workers.engine.model.weights import load_weights
from scaffold.workers.engine.scheduling.batcher import Batch, Span
from scaffold.workers.engine.scheduling.prefix_tree import PAGE
from scaffold.workers.shared.pretrained import Loaded
from tests.engine.decoders import VARIANTS, longrope, tiny_decoder
from tests.engine.support import random_ids
from tests.models import byte_tokenizer, tiny_model

IDS = random_ids(0, 30)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_computes(decoder, model):
    rows, slots = list(range(len(IDS))), list(range(PAGE, PAGE + len(IDS)))
    batch = Batch(IDS, rows, slots, [Span(0, len(IDS), array("i", slots))])

    def attend(query, key, value, window, softmax):
        kernel = PlainKernel(make_plan(batch, window, PlainKernel.tile(2)), query.device)
        pool = torch.zeros(slots[-1] + 1, key.shape[1], 2 * key.shape[2])
        return kernel(query, key, value, pool, softmax)

    got = decoder(torch.tensor(IDS), torch.tensor(rows), torch.tensor(rows[3:]), attend)
    expected = model(torch.tensor([IDS])).logits[0, 3:]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def addresses(model):
    return [weight.data_ptr() for weight in model.parameters()]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_description_gives_its_models_logits(variant):
    model = tiny_decoder(variant)
    assert_computes(read_decoder(model), model)
    join_projections(model)
    decoder = read_decoder(model)
    assert {len(each.qkv.parts + each.gate_up.parts) for each in decoder.layers} == {2}
    assert_computes(decoder, model)


def test_reading_neither_alters_nor_copies_the_weights():
    model = tiny_decoder("qwen2")
    before = addresses(model)
    layer = read_decoder(model).layers[1]
    assert addresses(model) == before
    held = [tensor for part in layer.qkv.parts + layer.gate_up.parts for tensor in part]
    assert {tensor.data_ptr() for tensor in held if tensor is not None} < set(before)


def test_joined_weights_are_held_once_and_still_belong_to_the_model():
    model, other = tiny_decoder("qwen2"), tiny_decoder("qwen2", seed=1)
    loaded = Loaded(model, byte_tokenizer(), "tiny")
    fingerprint = loaded.fingerprint()
    old = [weight.detach() for weight in model.model.layers.parameters() if weight.dim() == 2]
    join_projections(model, compact=True)
    assert {weight.data_ptr() for weight in old}.isdisjoint(addresses(model))
    assert loaded.fingerprint() == fingerprint
    storages = {w.untyped_storage().data_ptr(): w.untyped_storage() for w in model.parameters()}
    assert sum(each.nbytes() for each in storages.values()) == 4 * model.num_parameters()

    decoder, before = read_decoder(model), addresses(model)
    load_weights(model, other.state_dict())
    join_projections(model, compact=True)
    assert addresses(model) == before
    assert_computes(decoder, other)


def test_what_a_trainer_leaves_behind_does_not_count():
    model = tiny_decoder("llama")
    model(torch.tensor([IDS]), output_hidden_states=True)
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    assert_computes(read_decoder(make_twin(model)), model)
    inner = model.forward
    model.forward = lambda *args, **kwargs: inner(*args, **kwargs)  # It could change the logits.
    assert read_decoder(make_twin(model)) is None


def test_dynamic_rope_is_read_as_it_was_before_a_long_text():
    model = tiny_decoder("dynamic rope")
    model(torch.tensor([[0]]), position_ids=torch.tensor([[2000]]))
    assert_computes(read_decoder(model), model)


def with_adapter(model, _):
    from peft import LoraConfig

    model.add_adapter(LoraConfig(target_modules=["v_proj"]))


def offloaded(model, tmp_path):
    from accelerate import disk_offload

    disk_offload(model, tmp_path, execution_device="cpu")


def with_remote_code(model, _):
    home = {"__module__": "transformers_modules.someone.modeling_llama"}
    model.__class__ = type("LlamaForCausalLM", (LlamaForCausalLM,), home)


def packed(model, _):
    kind = type("Packed", (torch.nn.Parameter,), {})
    model.lm_head.weight = kind(model.lm_head.weight.data)


def pruned(model, _):
    model.model.layers[1].self_attn.q_proj = torch.nn.Linear(64, 32)


ALTERATIONS = {
    "hook": lambda model, _: model.model.layers[1].mlp.register_forward_hook(lambda *_: None),
    "hook on the whole": lambda model, _: model.register_forward_pre_hook(lambda *_: None),
    "patched": lambda model, _: setattr(model.model.norm, "forward", lambda x: x),
    "wrapped": lambda model, _: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head)),
    "another norm": lambda model, _: setattr(model.model, "norm", torch.nn.LayerNorm(64)),
    "mixed dtypes": lambda model, _: model.model.norm.half(),
    "quantised": lambda model, _: setattr(model, "is_quantized", True),
    "adapter": with_adapter,
    "offloaded": offloaded,
    "remote code": with_remote_code,
    "packed": packed,
    "pruned": pruned,
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_an_altered_model_is_neither_described_nor_joined(name, tmp_path):
    model = tiny_model()
    ALTERATIONS[name](model, tmp_path)
    before = addresses(model)
    join_projections(model)
    assert read_decoder(model) is None
    assert addresses(model) == before


def test_a_patched_class_is_not_described(monkeypatch):
    stock = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", functools.wraps(stock)(lambda *a: 2 * stock(*a)))
    assert read_decoder(tiny_model()) is None


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("olmo2", {}),
        ("llama", {"hidden_act": "relu"}),
        ("phi3", longrope(switch=64)),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    ],
    ids=["family", "activation", "longrope in reach", "dynamic rope in reach"],
)
def test_what_the_description_cannot_say_gets_none(architecture, config):
    assert read_decoder(tiny_model(architecture, **config)) is None
