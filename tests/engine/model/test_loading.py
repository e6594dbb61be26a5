"""How a model and its tokenizer are found, and where they go."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from scaffold import ConfigError
from scaffold.workers import LocalWorker, devices
from scaffold.workers.pretrained import load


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
