"""Each tuned CPU operation agrees with its plain twin."""

import logging
import random
from functools import partial

import pytest
import torch

from scaffold.workers.engine.cpu import library as cpu_library
from scaffold.workers.engine.cpu import model as cpu_model
from scaffold.workers.engine.cpu.attention import CpuKernel
from scaffold.workers.engine.cpu.linear import OneDnnLinear, PanelLinear
from scaffold.workers.engine.cpu.step import NativeModel
from scaffold.workers.engine.model.attention import PlainKernel, SoftmaxSettings
from scaffold.workers.engine.model.plan import make_plan
from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.prefix_tree import PAGE
from scaffold.workers.engine.scheduling.sequence import Sequence
from tests.engine.cpu.builds import TOLERANCES, built
from tests.engine.support import branching_prompts, greedy, reference, tiny_worker
from tests.models import tiny_model


@pytest.mark.parametrize("kind", ["panels", "oneDNN"])
def test_linear(kind, kernels, dtype):
    if kind == "oneDNN" and not OneDnnLinear.supports(dtype):
        dtype = torch.float32
    pack = OneDnnLinear if kind == "oneDNN" else partial(PanelLinear, kernels)
    for outputs, inputs, biased in [(1, 2, True), (64, 48, False), (101, 71, True)]:
        weight = (torch.randn(inputs, outputs) / inputs**0.5).to(dtype).T
        bias = torch.randn(outputs).to(dtype) if biased else None
        linear = pack(weight, bias)
        for rows in [*range(1, 10), 37]:
            x = torch.randn(1, rows, 2 * inputs).to(dtype)[..., :inputs]
            plain = x.float() @ weight.float().T + (bias.float() if biased else 0)
            torch.testing.assert_close(linear(x).float(), plain, **TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "value_size", "window", "softcap", "sinks"),
    [
        (9, 3, 64, 64, 0, 0, False),
        (2, 2, 32, 96, 0, 0, False),
        (7, 1, 32, 32, 21, 0, True),
        (2, 2, 10, 10, 13, 0, True),
        (4, 2, 24, 7, 40, 1.5, False),
        (71, 1, 8, 8, 0, 30, True),
    ],
)
def test_attention(kernels, dtype, heads, key_heads, size, value_size, window, softcap, sinks):
    pools = {
        k: torch.zeros(65 * PAGE, key_heads, size + value_size, dtype=dtype)
        for k in (PlainKernel, CpuKernel)
    }
    softmax = SoftmaxSettings(
        2 * size**-0.5, softcap, torch.randn(heads).to(dtype) if sinks else None
    )

    def forward(batch):
        shapes = [(heads, size), (key_heads, size), (key_heads, value_size)]
        states = [torch.randn(h, len(batch.tokens), d).to(dtype).transpose(0, 1) for h, d in shapes]
        plain, tuned = (
            kernel(make_plan(batch, window, kernel.tile(heads // key_heads)), pool.device)(
                *states, pool, softmax
            )
            for kernel, pool in pools.items()
        )
        torch.testing.assert_close(tuned, plain, **TOLERANCES[dtype])

    batcher, rng = Batcher(forward, 64, Admission("continuous", 32, 50)), random.Random(0)
    for ids in branching_prompts() * 4:
        batcher.add(Sequence(0, list(ids), len(ids)))
    for _ in range(8):
        for sequence, _ in batcher.step()[1]:
            sequence.tokens.append(rng.randrange(3))
            sequence.num_output_tokens += 1
    assert len(batcher.running) == 24
    by_head = pools[PlainKernel].unflatten(0, (-1, PAGE)).transpose(1, 2)
    assert torch.equal(by_head[1:].flatten(), pools[CpuKernel][PAGE:].flatten())


def test_a_hooked_model_runs_in_pytorch_and_keeps_its_hook():
    built(torch.float32)
    model, ids = tiny_model(), branching_prompts()[0]
    assert isinstance(cpu_model.cpu_model(model), NativeModel)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output)
    assert not isinstance(cpu_model.cpu_model(model), NativeModel)
    with tiny_worker(model) as worker:
        assert greedy(worker, [ids], 4) == [reference(model, ids, 4)]


def test_without_a_compiler_the_engine_still_runs(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpu_model, "library", cpu_library.library.__wrapped__)
    model, ids = tiny_model(), branching_prompts()[0]
    with caplog.at_level(logging.INFO, "scaffold"), tiny_worker(model) as worker:
        assert greedy(worker, [ids], 4) == [reference(model, ids, 4)]
    [record] = caplog.records
    assert "without its C kernels" in record.message


def test_a_wrong_kernel_is_caught_at_start_up(monkeypatch, caplog):
    built(torch.float32)
    right = CpuKernel.__call__
    monkeypatch.setattr(CpuKernel, "__call__", lambda *arguments: right(*arguments).flip(1))
    model, ids = tiny_model("gemma2"), branching_prompts()[0]
    with tiny_worker(model) as worker:
        assert greedy(worker, [ids], 4) == [reference(model, ids, 4)]
    [record] = caplog.records
    assert "without the tuned kernels, since its logits are off" in record.message
