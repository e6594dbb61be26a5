"""How a model and its tokenizer are found, and where they go."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from scaffold import ConfigError
from scaffold.workers import LocalWorker
from scaffold.workers.shared import devices
from scaffold.workers.shared.pretrained import load
from tests.engine.model.test_architectures import warnings
from tests.engine.support import generate, greedy, random_ids, reference
from tests.models import byte_tokenizer, tiny_model


def load_on_cpu(folder, **options):
    return load(folder, auto_class=AutoModelForCausalLM, device="cpu", **options)


def test_the_tokenizer_is_looked_for_where_the_model_is(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path / "checkpoint-9")
    loaded = load_on_cpu(tmp_path, model_kwargs={"subfolder": "checkpoint-9"})
    assert loaded.tokenizer.encode("a", add_special_tokens=False) == [ord("a")]


@pytest.mark.parametrize("name", ["dtype", "torch_dtype"])
def test_a_dtype_in_model_kwargs_counts(tiny_folder, name):
    stated = {name: torch.float16}
    assert load_on_cpu(tiny_folder, model_kwargs=stated).model.dtype == torch.float16
    with pytest.raises(ConfigError, match="given twice"):
        load_on_cpu(tiny_folder, dtype="float32", model_kwargs=stated)


def test_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert devices.pick_device("cuda:1").index == 1
    with pytest.raises(ConfigError, match="no cuda:2"):
        devices.pick_device("cuda:2")


def test_a_containers_limit_bounds_the_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    cpu = torch.device("cpu")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert devices.free_bytes(cpu) == 700
    (tmp_path / "memory.max").write_text("max\n")
    assert devices.free_bytes(cpu) > 1000


def test_a_misspelt_kernel_setting(tiny_folder, monkeypatch):
    monkeypatch.setenv("SCAFFOLD_KERNELS", "palin")
    with pytest.raises(ConfigError, match="SCAFFOLD_KERNELS"):
        LocalWorker(tiny_folder, device="cpu", dtype="float32")


def test_weights_go_straight_to_the_device(tiny_folder, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "to", lambda *_: pytest.fail("It was moved afterwards."))
    loaded = load(tiny_folder, auto_class=AutoModelForCausalLM, device="meta", dtype="float32")
    assert loaded.model.device.type == "meta"


def assert_runs(folder, model):
    ids = random_ids(0, 30)
    with LocalWorker(folder, device="cpu", dtype="float32") as worker:
        assert greedy(worker, [ids], 6) == [reference(model, ids, 6)]
        assert generate(worker, ids, max_tokens=1).usage.cached_tokens
        return generate(worker, "hi", max_tokens=1).usage.prompt_tokens


def save_adapter(base, folder):
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(base, lora).eval()
    model.save_pretrained(folder)
    return model


def test_an_adapters_folder(tiny_folder, tmp_path, monkeypatch):
    model = save_adapter(AutoModelForCausalLM.from_pretrained(tiny_folder), tmp_path)
    assert assert_runs(tmp_path, model) > 2
    byte_tokenizer("{{ messages[0].content }}").save_pretrained(tmp_path)
    assert assert_runs(tmp_path, model) == 2  # Its own tokenizer comes first.
    monkeypatch.setattr("scaffold.workers.shared.checkpoints.is_peft_available", lambda: False)
    with pytest.raises(ConfigError, match="pip install peft"):
        load_on_cpu(tmp_path)


VISION = {"hidden_size": 16, "intermediate_size": 16}
IMAGE_MODELS = {
    "mistral3": (
        {"model_type": "mistral", "sliding_window": None},
        VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8},
    ),
    "qwen3_vl": (
        {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
        VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    ),
}


@pytest.mark.parametrize("kind", IMAGE_MODELS)
def test_an_image_model_writes_text(kind, tmp_path, caplog):
    text, vision = IMAGE_MODELS[kind]
    shape = tiny_model().config.to_diff_dict()
    for name in ("model_type", "rope_parameters"):
        del shape[name]
    config = AutoConfig.for_model(kind, text_config=shape | text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    assert_runs(tmp_path / "base", model)
    assert_runs(tmp_path / "adapter", save_adapter(model, tmp_path / "adapter"))
    assert warnings(caplog) == []
