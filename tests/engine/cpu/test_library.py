"""The compiled kernels are kept between processes."""

import os
import subprocess
import sys

import torch

from tests.engine.cpu.test_cpu_kernels import built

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
