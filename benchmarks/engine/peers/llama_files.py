"""The GGUF files that llama-server runs. Each is written once, and kept if --llama-cache is set."""

import fcntl
import subprocess
from pathlib import Path

import torch

from benchmarks.engine.contender import Setup

_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


def plain_type(setup: Setup) -> str:
    """The unquantised type: the one asked for, or else the 16 bits that the device does best."""
    if setup.asked_dtype or setup.device != "cpu":
        return _TYPES[setup.dtype]
    return "BF16" if torch.cpu._is_avx512_bf16_supported() else "F16"


def gguf_file(setup: Setup, kind: str) -> Path:
    setup.llama_folder.mkdir(parents=True, exist_ok=True)
    with (setup.llama_folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two contenders load at once, from the same source.
        return _written(setup, kind)


def _written(setup: Setup, kind: str) -> Path:
    path = setup.llama_folder / f"{kind}.gguf"
    if path.exists():
        return path
    unfinished = path.with_suffix(".part")
    if kind in ("F32", "BF16"):
        from benchmarks.gguf_export import write_gguf

        write_gguf(setup.model, unfinished, "float32" if kind == "F32" else "bfloat16")
    else:
        quantize = Path(str(setup.llama_server)).with_name("llama-quantize")
        if not quantize.exists():
            raise FileNotFoundError(f"{kind} weights need {quantize}. Build it with llama-server.")
        command = [quantize, _written(setup, "BF16"), unfinished, kind]
        done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"llama-quantize failed:\n{done.stderr[-2000:]}")
    return unfinished.rename(path)
