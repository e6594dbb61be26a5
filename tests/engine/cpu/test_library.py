"""The kernels build with the compilers that people have, and are kept between processes."""

import os
import shutil
import subprocess
import sys

import torch

from scaffold.workers.engine.cpu import library
from tests.engine.cpu.builds import built, need

# The stub saves importing torch, of which the library needs only the names of dtypes.
LOAD = """
import sys, types
sys.modules["torch"] = types.SimpleNamespace(dtype=object, bfloat16=None)
from scaffold.workers.engine.cpu.library import library
assert library("float32") is not None
"""


def test_a_damaged_file_is_built_again(tmp_path):
    built(torch.float32)

    def load():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        subprocess.run([sys.executable, "-c", LOAD], env=environment, check=True)
        [file] = (tmp_path / "scaffold").iterdir()
        return file

    file = load()
    size, written = file.stat().st_size, file.stat().st_mtime_ns
    assert load().stat().st_mtime_ns == written
    os.truncate(file, size // 2)
    assert load().stat().st_size == size


def test_the_portable_kernels_compile_for_arm(tmp_path):
    need(compiler := shutil.which("aarch64-linux-gnu-gcc"), "compiler for Arm")
    source, built = library._FOLDER / "kernels.c", tmp_path / "kernels.so"
    flags = [*library._FLAGS, "-DBF16", "-Wall", "-Werror", "-shared"]
    subprocess.run([compiler, *flags, source, "-o", built, "-lm"], check=True)
    assert built.read_bytes()[18:20] == (183).to_bytes(2, "little")  # ELF's number for AArch64.


def test_a_compiler_without_openmp_builds_the_kernels(tmp_path, monkeypatch):
    built(torch.float32)
    compiler = tmp_path / "cc"
    compiler.write_text('case "$*" in *-fopenmp*) exit 1;; esac; exec cc "$@" -O0')
    monkeypatch.setenv("CC", f"sh {compiler}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert library.library.__wrapped__(torch.float32).panel_columns() >= 8
