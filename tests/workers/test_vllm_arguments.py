"""What VllmWorker does before it needs vLLM. The rest is in tests/peers."""

import os
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from huggingface_hub import hf_hub_download

from scaffold import ConfigError
from scaffold.workers import VllmWorker, load_worker
from scaffold.workers.vllm.fingerprint import _file_digests
from tests.models import SMOL, tiny_model


@pytest.fixture
def _no_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(os, "environ", {"VLLM_LOGGING_LEVEL": "DEBUG"})


@pytest.mark.usefixtures("_no_vllm")
def test_a_missing_vllm_is_named():
    with pytest.raises(ConfigError, match=r"needs vLLM.*Install"):
        load_worker("any/model", engine="vllm")


@pytest.mark.usefixtures("_no_vllm")
def test_vllm_is_told_to_send_nothing_before_it_is_imported():
    with pytest.raises(ConfigError):
        VllmWorker("any/model")
    assert (os.environ["VLLM_NO_USAGE_STATS"], os.environ["VLLM_HOST_IP"]) == ("1", "127.0.0.1")
    assert os.environ["VLLM_LOGGING_LEVEL"] == "DEBUG"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"model": "./nowhere"}, "no folder './nowhere'"),
        ({"tokenizer": 3}, "tokenizer must be a hub name or a folder"),
        ({"tensor_parallel": 0}, "tensor_parallel must be a whole number"),
        ({"tensor_parallel_size": 2}, "Pass tensor_parallel"),
        ({"override_generation_config": {}}, "Pass defaults"),
        ({"reasoning_parser": "qwen3"}, "itself renders prompts and reads thoughts"),
        ({"defaults": {"top_p": 2}}, "top_p"),
        ({"base_url": "http://127.0.0.1:1"}, "engine is for a local model"),
        ({"engine": "sglang"}, "engine must be 'local' or 'vllm'"),
    ],
)
def test_mistakes(arguments, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load_worker(**{"model": "any/model", "engine": "vllm"} | arguments)


def test_a_loaded_model_is_refused():
    with pytest.raises(ConfigError, match="save_pretrained, or use LocalWorker"):
        VllmWorker(tiny_model())


def test_a_hub_model_has_the_digests_of_its_copy_in_a_folder(tmp_path):
    for file in ("config.json", "model.safetensors"):
        shutil.copy(hf_hub_download(SMOL, file), tmp_path)
    on_hub, copied, remote = (
        _file_digests(SimpleNamespace(model=name, revision=None))
        for name in (SMOL, str(tmp_path), "nobody/nothing")
    )
    assert (len(on_hub), on_hub, remote) == (2, copied, [])


def test_the_engine_ends_if_hashing_the_weights_is_interrupted(monkeypatch):
    runner = AsyncMock()
    monkeypatch.setitem(sys.modules, "scaffold.workers.vllm.runner", Mock(Runner=lambda _: runner))
    monkeypatch.setattr("scaffold.workers.vllm.worker.configure", Mock())
    monkeypatch.setattr(
        "scaffold.workers.vllm.worker.fingerprint", Mock(side_effect=KeyboardInterrupt)
    )
    with pytest.raises(KeyboardInterrupt):
        VllmWorker("model")
    runner.close.assert_awaited_once()
