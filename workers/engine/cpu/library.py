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
from ctypes import c_float, c_long, c_void_p
from pathlib import Path

import torch

from scaffold.core.base.loop import logger

_FOLDER = Path(__file__).parent
_SOURCES = ("linear.c", "attention.c")
_HEADER = "vectors.h"
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
# At -O3 GCC rearranges the inner loops until their sums no longer fit in registers.
_FLAGS = (_NATIVE, "-O2", "-fopenmp", "-ffp-contract=fast", "-fno-strict-aliasing", "-fPIC")

_SIGNATURES = {
    "linear": [c_void_p] * 4 + [c_long] * 3,
    "rms_norm": [c_void_p] * 3 + [c_long] * 2 + [c_float],
    "gate": [c_void_p] * 2 + [c_long] * 2,
    "rotate": [c_void_p] * 3 + [c_long] * 4,
    "attend": [c_void_p],
}


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for fp32 or bf16, or None without a compiler that has OpenMP."""
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS]
    if dtype == torch.bfloat16:
        compiler.append("-DBF16")
    try:
        kernels = _load(compiler)
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", None) or error
        logger.info("The engine runs without its C kernels, which did not build: %s", detail)
        return None
    for name, arguments in _SIGNATURES.items():
        getattr(kernels, name).argtypes = arguments
    return kernels


def _load(compiler: list[str]) -> ctypes.CDLL:
    # The macros name the compiler and every instruction set, so machines can share a home folder.
    macros = _run([*compiler, "-dM", "-E", "-x", "c", os.devnull])
    texts = [(_FOLDER / name).read_text() for name in (*_SOURCES, _HEADER)]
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
        _run([*compiler, "-shared", *(str(_FOLDER / n) for n in _SOURCES), "-o", str(built), "-lm"])
        kernels = ctypes.CDLL(str(built))
        with contextlib.suppress(OSError):
            built.replace(cache / _name_by_content(stem, built))
        return kernels


def _name_by_content(stem: str, file: Path) -> str:
    """Loading a damaged library kills the process, so a file's name holds its checksum."""
    return f"{stem}-{hashlib.sha256(file.read_bytes()).hexdigest()[:20]}.so"


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
