"""The kernels compile for an A100 and an H100 just as they would be launched, with no GPU."""

from types import SimpleNamespace

import pytest
import torch

from scaffold.workers.engine.model.attention import Scoring

gpu_attention = pytest.importorskip("scaffold.workers.engine.gpu.attention")

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # The most for one program.


def compile_only(monkeypatch, capability):
    """From now on a launch stops once it has its binary. They gather in the dict returned."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    absent_gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # Triton keeps a cache for each.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    binaries, run = {}, JITFunction.run

    def compile_instead(self, *args, warmup, **kwargs):
        binary = run(self, *args, warmup=True, **kwargs)
        binaries[binary.hash] = binary

    monkeypatch.setattr(driver, "_active", absent_gpu)
    monkeypatch.setattr(JITFunction, "run", compile_instead)
    return binaries


def launch(dtype, size, scoring, rows=1, first=0, window=0):
    query, key = (torch.zeros(heads, rows, size, dtype=dtype).transpose(0, 1) for heads in (32, 8))
    kernel = gpu_attention.TableKernel(torch.zeros(8, dtype=torch.int32), first, window, rows, rows)
    kernel(query, key, key, torch.zeros(16, 8, 2 * size, dtype=dtype), scoring)


@pytest.mark.parametrize(
    ("capability", "size", "scoring", "product"),
    [
        (80, 256, Scoring(0.1, 50.0, torch.zeros(32)), "mma.sync"),
        (90, 128, Scoring(0.1), "wgmma"),
    ],
    ids=["sm_80", "sm_90"],
)
def test_four_binaries_serve_every_batch(monkeypatch, capability, size, scoring, product):
    binaries = compile_only(monkeypatch, capability)
    for rows, first, window in [(1, 0, 0), (16, 1, 1), (37, 8, 4096)]:
        launch(torch.bfloat16, size, scoring, rows, first, window)
    assert [binary.name for binary in binaries.values()] == ["store", "attend", "attend", "merge"]
    for binary in binaries.values():
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY[capability]
    _, tall, short, _ = binaries.values()
    assert product in tall.asm["ptx"]
    assert "mma.sync" in short.asm["ptx"]


def test_float32_is_not_rounded_to_tf32(monkeypatch):
    binaries = compile_only(monkeypatch, 90)
    launch(torch.float32, 16, Scoring(0.1))
    assert len(binaries) == 4
    assert not any(".tf32" in binary.asm["ptx"] for binary in binaries.values())
