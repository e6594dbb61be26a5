"""--model-option gives any argument to the model's worker."""

import os
from pathlib import Path

import pytest

from scaffold.workers import load_worker
from tests.remote.fake_server import FakeServer, answer


def option(*pairs):
    return [part for pair in pairs for part in ("--model-option", pair)]


def test_a_local_model_takes_them_and_no_server_is_asked(command, tiny_folder):
    flags = ["ask", "hi" * 40, "-m", tiny_folder, "--json"]
    [row] = command(*flags, *option('defaults={"max_tokens": 3, "ignore_eos": true}')).rows
    assert row["usage"]["completion_tokens"] == 3
    assert "cache of 32" in command(*flags, *option("kv-cache-tokens=32")).err


def test_a_local_option_keeps_prompts_from_the_environments_server(command):
    with FakeServer(answer("Hello")) as server:
        os.environ["OPENAI_BASE_URL"] = server.url
        line = command("ask", "hi", "-m", "name", *option("batching=odd")).mistake
    assert "batching must be" in line
    assert not server.headers


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (option("colour=red"), "no option 'colour' for a local model. Try batching"),
        ([*option("process=true"), "--base-url", "http://127.0.0.1:1"], "a server's model"),
        ([*option("dtype=float32"), "--dtype", "bfloat16"], "--dtype and --model-option"),
        ([*option("tensor_parallel=2"), "--num-gpus", 2], "--num-gpus and --model-option"),
        ([*option('defaults={"top_p": 0.5}'), "--top-p", 1], "--top-p and --model-option"),
        (option("base_url=x"), "Use --base-url"),
        (option("defaults=3"), "takes JSON"),
    ],
)
def test_mistakes(fake, flags, complaint):
    assert complaint in fake("ask", "hi", *flags).mistake


def test_the_default_models_sampling_gives_way(command, model):
    command("ask", "hi", *option('defaults={"temperature": 0.1}'))
    assert (model.tasks[0].temperature, model.tasks[0].top_p) == (None, 0.9)


def test_a_run_records_what_decides_its_answers_and_no_secret(command):
    Path("in.txt").write_text("hi\n")
    defaults = 'defaults={"top_p": 0.5, "extra_body": {"user": "hush-body"}}'
    with FakeServer(answer("Hello")) as server:
        flags = ["run", "in.txt", "-o", "out.jsonl", "-m", "model", "--base-url", server.url]
        assert command(*flags, *option("api_key=81726354", defaults)).code == 0
        assert "Bearer 81726354" in dict(server.headers[0]).values()
        assert command(*flags, *option("api_key=other", "max_retries=9", defaults)).code == 0
        assert "model_options" in command(*flags, *option(defaults.replace("5", "6"))).mistake
    stored = "".join(file.read_text() for file in Path().glob("out.jsonl*"))
    assert "81726354" not in stored
    assert "hush-body" not in stored


def test_a_quantised_run_is_not_resumed_without_it(command, tiny_folder):
    Path("in.txt").write_text("hi\n")
    flags = ["run", "in.txt", "-o", "out.jsonl", "-m", tiny_folder, "--max-tokens", 2]
    assert command(*flags, "--quantization", "int8").code == 0
    assert "-int8' and is now" in command(*flags).err
    served = ["ask", "hi", "-m", "name", "--base-url", "http://127.0.0.1:1"]
    assert "for a local model" in command(*served, "--quantization", "int8").mistake


def test_vllm_gets_the_flags_and_its_own_options(command, model, monkeypatch):
    given = []

    def load(name, **options):
        given.append(options)
        return model

    monkeypatch.setattr("scaffold.workers.vllm.worker.VllmWorker", load)
    monkeypatch.setattr("scaffold.workers.load_worker", load_worker)
    os.environ["OPENAI_BASE_URL"] = "http://127.0.0.1:1"
    Path("in.txt").write_text("hi\n")
    flags = ["run", "in.txt", "-o", "out.jsonl", "-m", "name", "--engine", "vllm"]
    assert command(*flags, *option("max-model-len=64", "hf_token=hush")).code == 0
    assert command(*flags, "--num-gpus", 2, "--dtype", "float16", "--quantization", "fp8").code == 0
    assert given == [
        {"max_model_len": 64, "hf_token": "hush"},
        {"tensor_parallel": 2, "dtype": "float16", "quantization": "fp8"},
    ]
    assert "hush" not in "".join(file.read_text() for file in Path().glob("out.jsonl*"))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--engine", "sglang"], "engine must be 'local' or 'vllm'"),
        (["--engine", "vllm", "--device", "cuda:1"], "CUDA_VISIBLE_DEVICES"),
        (["--engine", "vllm", "--base-url", "http://127.0.0.1:1"], "--engine is for a local model"),
        (option("engine=vllm"), "Use --engine"),
    ],
)
def test_mistakes_with_an_engine(command, flags, complaint):
    assert complaint in command("ask", "hi", "-m", "name", *flags).mistake
