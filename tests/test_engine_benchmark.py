import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.engine.__main__ import main
from benchmarks.engine.contender import Contender, Round, Setup, Widths, time_round
from benchmarks.engine.limit import Costs, limit
from benchmarks.engine.machine import Machine
from benchmarks.engine.models import SHAPES, plain_words, write_random_model
from benchmarks.engine.ours import Scaffold
from benchmarks.engine.race import Outcome
from benchmarks.engine.report import summarise
from benchmarks.engine.workloads import WORKLOADS, Completion, Prompt, each_sample


def test_a_run_reports_each_contender_and_outlives_a_failure(
    tiny_folder, tmp_path, capsys, monkeypatch
):
    (tmp_path / "vllm.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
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

    assert rows["scaffold"]["bytes_per_weight"] == 4

    other, whole = tmp_path / "other.json", tmp_path / "whole.json"
    part = json.loads(figures.read_text()) | {"workloads": {"single": tree}}
    other.write_text(json.dumps(part))
    merging = ["--merge", str(figures), str(other), "--json", str(whole)]
    assert main([*merging, "--plot", str(plot)]) == 0
    assert list(json.loads(whole.read_text())["workloads"]) == ["tree", "single"]
    assert "| Tree | Single |" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")

    other.write_text(json.dumps(part | {"threads": 2}))
    with pytest.raises(SystemExit):
        main(merging)
    assert "same settings" in capsys.readouterr().err


def test_each_contender_has_the_limit_and_the_rival_of_its_weights():
    single = WORKLOADS["single"]
    costs = Costs(token_flops=0, logits_flops=0, attention_flops=0, weight_bytes=100, kv_bytes=0)
    wide, narrow = Widths(2, 2), Widths(1, 2)
    machine, prompts = Machine("", flops=1, bytes_per_second=2000), single.draw(range(9), seed=0)
    limits = {each: limit(prompts, 1, costs.stored_as(each), machine) for each in (wide, narrow)}
    runs = {
        "scaffold": (wide, 8),
        "scaffold-int8": (narrow, 15),
        "llama-server": (wide, 4),
        "llama-server-q8": (narrow, 5),
    }
    outcomes = {
        name: Outcome(widths=widths, rounds=[Round(tokens, 1, None, None)])
        for name, (widths, tokens) in runs.items()
    }
    rows = summarise(outcomes, single, limits)
    assert [row["share_of_limit"] for row in rows.values()] == pytest.approx([0.8, 0.75, 0.4, 0.25])
    assert [rows[name]["scaffold_ratio"] for name in ("llama-server", "llama-server-q8")] == [2, 3]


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
    ours = Scaffold(Setup(str(tmp_path), "cpu", "float32", 1, tmp_path, "float32"), workload)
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
