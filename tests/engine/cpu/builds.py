import os

import pytest
import torch

from scaffold.workers.engine.cpu.library import library

TOLERANCES = {
    torch.float32: {"rtol": 1e-4, "atol": 1e-4},
    torch.bfloat16: {"rtol": 0.02, "atol": 0.02},
}


def need(present, what):
    if not present and not os.environ.get("CI"):
        pytest.skip(f"There is no {what}.")
    assert present, f"There is no {what}."


def built(dtype):
    need(library(dtype), "C compiler")
    return library(dtype)
