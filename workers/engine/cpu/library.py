"""Compiles the C kernels for this very processor on first use, and keeps the result."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import c_long, c_void_p
from pathlib import Path

import torch

from scaffold.core.base.loop import logger

_FOLDER = Path(__file__).with_name("native")
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
# At -O3 GCC rearranges the inner loops until their sums no longer fit in registers.
_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-strict-aliasing", "-fPIC", "-pthread")


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for fp32 or bf16, or None without a compiler."""
    for threads in (["-fopenmp"], []):  # A Mac's compiler has no OpenMP.
        try:
            return build(dtype, [_NATIVE, *threads])
        except (OSError, subprocess.CalledProcessError) as error:
            detail = getattr(error, "stderr", None) or error
    logger.info("The engine runs without its C kernels, which did not build: %s", detail)
    return None


def build(dtype: torch.dtype, flags: list[str]) -> ctypes.CDLL:
    """The kernels for the instructions and the threads that the compiler's `flags` choose."""
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *flags]
    kernels = _load([*compiler, "-DBF16"] if dtype == torch.bfloat16 else compiler)
    for function in (kernels.run_step, kernels.run_linear, kernels.run_attention):
        function.argtypes, function.restype = [c_long, c_void_p], None
    return kernels


def _load(compiler: list[str]) -> ctypes.CDLL:
    # The macros name the compiler and every instruction set, so machines can share a home folder.
    macros = _run([*compiler, "-dM", "-E", "-x", "c", os.devnull])
    texts = [file.read_text() for file in sorted(_FOLDER.glob("*.[ch]"))]
    key = hashlib.sha256(repr((compiler, sorted(macros.splitlines()), texts)).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "scaffold")
    stem = f"kernels-{key[:20]}"
    with contextlib.suppress(OSError):
        for kept in cache.glob(f"{stem}-*.so"):
            if kept.name == _name_by_content(stem, kept):
                return ctypes.CDLL(str(kept))
            kept.unlink()

    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache if os.access(cache, os.W_OK) else None) as folder:
        built = Path(folder, f"{stem}.so")
        _run([*compiler, "-shared", str(_FOLDER / "kernels.c"), "-o", str(built), "-lm"])
        kernels = ctypes.CDLL(str(built))
        with contextlib.suppress(OSError):
            built.replace(cache / _name_by_content(stem, built))
        return kernels


def _name_by_content(stem: str, file: Path) -> str:
    """Loading a damaged library kills the process, so a file's name holds its checksum."""
    return f"{stem}-{hashlib.sha256(file.read_bytes()).hexdigest()[:20]}.so"


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
