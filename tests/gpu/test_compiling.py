"""The kernels compile for the GPUs that people have just as they would be launched, with no GPU."""

import re
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from scaffold.workers.engine.gpu import fused
from scaffold.workers.engine.gpu.attention import TableKernel
from scaffold.workers.engine.gpu.experts import grouped_linear, route
from scaffold.workers.engine.model.attention import SoftmaxSettings
from scaffold.workers.engine.model.decoder import Norm, Rope
from scaffold.workers.engine.model.families import read_decoder
from tests.models import tiny_model

# The most for one program, on a T4, an A100, an RTX 4090 and an H100.
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
MOST_SPILLED = 64  # Bytes for each thread, beside the 1,020 of its registers.

each_gpu = pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)


@pytest.fixture
def binaries(monkeypatch, capability):
    """A launch stops once it has its binary. The different ones gather in this list."""
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # Triton keeps a cache for each.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    found, run = [], JITFunction.run

    def compile_instead(self, *args, warmup, **kwargs):
        binary = run(self, *args, warmup=True, **kwargs)
        if binary not in found:
            found.append(binary)

    monkeypatch.setattr(driver, "_active", absent_gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(capability, 10))
    monkeypatch.setattr(JITFunction, "run", compile_instead)
    return found


@pytest.fixture
def dtype(capability):
    return torch.bfloat16 if capability >= 80 else torch.float16


def assert_they_fit(binaries, capability, folder):
    for binary in binaries:
        assert binary.metadata.shared <= SHARED_MEMORY[capability], binary.name
        (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
        usage = subprocess.check_output(command, text=True)
        assert int(re.search(r"STACK:(\d+)", usage)[1]) <= MOST_SPILLED, binary.name
        # Qwen2's queries times its keys overflow float16, and float32 must not be rounded.
        assert not re.search(r"(fma|mul|add)(\.rn)?\.f16|\.tf32", binary.asm["ptx"]), binary.name


def attend(dtype, size, softmax, rows=1, first=0, window=0):
    query, key = (torch.zeros(heads, rows, size, dtype=dtype).transpose(0, 1) for heads in (32, 8))
    kernel = TableKernel(torch.zeros(8, dtype=torch.int32), first, window, rows, rows)
    pool = torch.zeros(16, 8, 2 * size, dtype=dtype)
    kernel(query, key, key, pool, softmax)
    return kernel, pool


@each_gpu
@pytest.mark.parametrize("size", [64, 128, 256])
def test_five_binaries_serve_attention_in_any_batch(binaries, tmp_path, capability, dtype, size):
    """Heads of 64 have sinks as in gpt-oss, 128 norms as in Qwen3, and 256 Gemma's soft cap."""
    softmax = SoftmaxSettings(0.1, 50.0 * (size == 256), torch.zeros(32) if size == 64 else None)
    decoder = replace(read_decoder(tiny_model()), heads=32, key_heads=8, head_size=size)
    decoder = replace(decoder, rope=Rope(torch.zeros(size // 2), 1.0))
    norm = Norm(torch.zeros(size, dtype=dtype), 1e-6) if size == 128 else None
    layer = replace(decoder.layers[0], query_norm=norm, key_norm=norm)
    for rows, first, window in [(1, 0, 0), (16, 1, 1), (37, 8, 4096)]:
        kernel, pool = attend(dtype, size, softmax, rows, first, window)
        qkv, turns = torch.zeros(rows, 48 * size, dtype=dtype), torch.zeros(rows, size)
        fused.rotate_and_store(decoder, layer, qkv, turns, kernel, pool)
    names = [binary.name for binary in binaries]
    assert names == ["store", "attend", "attend", "merge", "rotate_and_store"]
    assert_they_fit(binaries, capability, tmp_path)
    if capability >= 80:
        assert ("wgmma" if capability == 90 else "mma.sync") in binaries[1].asm["ptx"]
        assert "mma.sync" in binaries[2].asm["ptx"]


@each_gpu
def test_norms_gates_and_experts_fit(binaries, tmp_path, capability, dtype):
    weights = torch.empty(8, 1536, 2048, dtype=dtype).mT
    for rows in (1, 16, 37, 256):
        hidden, gate_up = (torch.empty(rows, size, dtype=dtype) for size in (5120, 2 * 6144))
        fused.add_and_norm(hidden, hidden, 1.0, Norm(hidden[0], 1e-6))
        fused.gate(gate_up, "silu")
        routes = route(torch.zeros(rows, 2, dtype=torch.int64), 8)
        grouped_linear(torch.empty(rows, 2048, dtype=dtype), weights, None, routes)
    assert len(binaries) == (4 if capability >= 80 else 3)
    assert_they_fit(binaries, capability, tmp_path)


@pytest.mark.parametrize("capability", [89])
def test_float32_fits_and_is_not_rounded_to_tf32(binaries, tmp_path, capability):
    attend(torch.float32, 256, SoftmaxSettings(0.1))
    routes = route(torch.zeros(1, 2, dtype=torch.int64), 8)
    grouped_linear(torch.zeros(1, 64), torch.zeros(8, 64, 64), torch.zeros(8, 64), routes)
    assert len(binaries) == 5
    assert_they_fit(binaries, capability, tmp_path)
