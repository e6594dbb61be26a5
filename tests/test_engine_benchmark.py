import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.engine.__main__ import main
from benchmarks.engine.contender import Contender, Setup, time_round
from benchmarks.engine.limit import Costs, limit
from benchmarks.engine.machine import Machine
from benchmarks.engine.models import SHAPES, plain_words, write_random_model
from benchmarks.engine.ours import Scaffold
from benchmarks.engine.workloads import WORKLOADS, Completion, Prompt, each_sample


def test_a_run_reports_each_contender_and_outlives_a_failure(
    tiny_folder, tmp_path, capsys, monkeypatch
):
    (tmp_path / "vllm.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    figures, plot = tmp_path / "engine.json", tmp_path / "engine.png"
    small = "--workloads tree --scale 0.1 --rounds 2 --device cpu --dtype float32 --threads 1"
    contenders = "--contenders scaffold generate generate_batch vllm"
    paths = ["--model", tiny_folder, "--json", str(figures)]

    assert main([*small.split(), *contenders.split(), *paths]) == 1

    tree = json.loads(figures.read_text())["workloads"]["tree"]
    rows = tree["contenders"]
    assert list(tree["skipped"]) == ["generate"]
    assert "broken install" in rows["vllm"]["error"]
    for name in ("scaffold", "generate_batch"):
        assert [each["tokens"] for each in rows[name]["rounds"]] == [16 * 8 * 2] * 2
    assert all(each["prefilled_tokens"] >= 55 for each in rows["scaffold"]["rounds"]), "cache warm"
    assert rows["scaffold"]["recomputed_per_beam_step"] <= 16
    assert "failed" in capsys.readouterr().out

    assert main(["--redraw", str(figures), "--plot", str(plot)]) == 0
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "billions"), [("gpu-samples", 8.03), ("gpu-reasoning", 1.72)])
def test_a_gpu_workload_runs_on_a_checkpoint_of_its_shape(tmp_path, monkeypatch, name, billions):
    workload = WORKLOADS[name].scaled(0.001)
    shape = SHAPES[workload.shape]
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape))
    assert round(empty.num_parameters() / 1e9, 2) == billions

    small = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    monkeypatch.setitem(SHAPES, workload.shape, shape | small)
    write_random_model(workload.shape, tmp_path, torch.device("cpu"), torch.float32)
    ours = Scaffold(Setup(str(tmp_path), "cpu", "float32", 1, tmp_path), workload)
    with ours._worker, ours._llm:
        prompts = workload.draw(plain_words(str(tmp_path)), seed=0)
        assert time_round(ours, workload, prompts).tokens == 16 * 16 * 2
    assert ours.settings == "defaults"


def test_a_contender_that_stops_early_fails():
    class Hasty(Contender):
        def sample(self, prompts):
            return [Completion([0] * (p.new_tokens - 1), None) for p in each_sample(prompts)]

    single = WORKLOADS["single"]
    with pytest.raises(RuntimeError, match="63 tokens"):
        time_round(Hasty(), single, single.draw(range(100), seed=0))


def test_the_limit_counts_shared_tokens_once():
    prompts = [Prompt([1, 2, 3], samples=2, new_tokens=2), Prompt([1, 2, 4], 2, 2)]
    costs = Costs(token_flops=100, logits_flops=10, attention_flops=1, weight_bytes=50, kv_bytes=1)
    prefill_flops = 4 * 100 + 2 * 10 + (1 + 2 + 3 + 3)
    decode_flops = 4 * (100 + 10 + 4)
    by_compute = limit(prompts, 1, costs, Machine("", flops=1, bytes_per_second=1e9))
    by_memory = limit(prompts, 1, costs, Machine("", flops=1e9, bytes_per_second=1))
    assert by_compute == pytest.approx(8 / (prefill_flops + decode_flops))
    assert by_memory == pytest.approx(8 / (50 + 50 + 4 + 4))
