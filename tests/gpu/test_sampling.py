"""Sampling as a GPU does it: the nucleus kernel, and a step that waits for the device once."""

import pytest
import torch

from scaffold import GenerationTask
from scaffold.workers.engine import transfers
from scaffold.workers.engine.sampling.sources import Sampling, Source
from scaffold.workers.engine.sampling.truncation import nucleus_by_sorting
from scaffold.workers.engine.steps import Stepper
from tests.engine.sampling.test_sampler import SETTINGS, logits_of, sample
from tests.engine.support import run_all, tiny_worker
from tests.models import tiny_model

nucleus = pytest.importorskip("scaffold.workers.engine.gpu.nucleus")
capture = pytest.importorskip("scaffold.workers.engine.gpu.capture")


def test_the_kernel_finds_the_nucleus_that_sorting_does(device):
    logits = logits_of(6, 1500).to(device)
    weights = (logits - logits.amax(1, True)).exp()
    weights[4, 100:] = 0
    top_p = torch.tensor([[1e-9], [0.3], [0.9], [0.999], [0.9], [1.0]], device=device)
    least = nucleus.nucleus_by_search(weights, top_p)
    assert torch.equal(least, nucleus_by_sorting(weights, top_p))
    assert (least[0], least[5]) == (1, 0)


def test_the_device_draws_the_tokens_that_the_host_does(device):
    settings = [*SETTINGS, {"temperature": 0, "repetition": 1.5, "presence": 9}, {"logprobs": 2}]
    logits = logits_of(len(settings))
    sources = [
        Source(Sampling(seed=row, **each), [int(logits[row].argmax())])
        for row, each in enumerate(settings)
    ]
    on_host = sample(logits, sources)
    on_device = sample(logits.to(device), sources, nucleus=nucleus.nucleus_by_search)
    assert on_device.tokens == on_host.tokens
    assert on_device.top_logprobs[-1] == pytest.approx(on_host.top_logprobs[-1], abs=1e-4)


def test_a_step_waits_for_the_device_once(device, monkeypatch, logged):
    step, wait = Stepper.step, transfers.Download.wait
    reads, waits = set(), []

    def watched(self, news):
        waits.append(0)
        with capture.HostReads() as noted:
            step(self, news)
        reads.update(noted.found)

    def counted(self):
        waits[-1] += 1
        return wait(self)

    monkeypatch.setattr(transfers, "has_own_queue", lambda device: True)
    model = tiny_model(num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
    fields = {"top_p": 0.9, "logprobs": 2, "presence_penalty": 1, "max_tokens": 4}
    tasks = [
        GenerationTask(prompt="a", ignore_eos=True, **fields),
        GenerationTask(prompt="b", json_schema={"const": "words"}, top_k=5, **fields),
    ]
    with tiny_worker(model.to(device), kv_cache_tokens=1024) as worker:
        monkeypatch.setattr(Stepper, "step", watched)
        monkeypatch.setattr(transfers.Download, "wait", counted)
        assert [len(each.token_ids) for each in run_all(worker, tasks)] == [4, 4]
    assert (waits, reads, logged()) == ([0, 1, 1, 1, 1], set(), [])
