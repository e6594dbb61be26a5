"""These tests run on a GPU if there is one, and else on CPU tensors. Only capture needs a GPU."""

import functools
import logging
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

collect_ignore_glob = [] if find_spec("triton") else ["test_*"]  # Triton is for Linux only.


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    is_before_ampere = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
    if is_before_ampere and "bfloat16" in item.name:
        pytest.skip("this GPU has no bfloat16")


@pytest.fixture
def device(_gpu_or_stand_in, monkeypatch):
    """Without a GPU, the kernels run in Triton's interpreter."""
    with nullcontext() if _gpu_or_stand_in.type == "cuda" else _interpreter(monkeypatch):
        yield _gpu_or_stand_in


@pytest.fixture
def quick_device(_gpu_or_stand_in, monkeypatch):
    """Without a GPU, the kernels' plain twins run, since the interpreter is slow."""
    from tests.gpu import twins

    if _gpu_or_stand_in.type == "cpu":
        twins.install(monkeypatch)
    return _gpu_or_stand_in


@pytest.fixture
def _gpu_or_stand_in(monkeypatch):
    """The CPU takes an A100's tiles, and a graph's replay on it just does the work again."""
    import torch

    from scaffold.workers.engine.gpu import graphs

    monkeypatch.setattr(graphs, "_warned", set())
    if not torch.cuda.is_available():
        monkeypatch.setattr(graphs, "capturing", lambda _: nullcontext(lambda work: work))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with torch.no_grad():
        yield torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def logged(caplog):
    """Call it for the library's warnings so far. Each fallback gives one."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("scaffold") and record.levelno >= logging.WARNING
    ]


@contextmanager
def _interpreter(monkeypatch):
    """TRITON_INTERPRET is read as Triton is imported, and would rule out the compiler's tests."""
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    from scaffold.workers.engine.gpu.kernels import attend

    interpreted = functools.cache(lambda fn: interpreter.InterpretedFunction(fn).rewrite())

    def run(self, *args, grid, warmup, **kwargs):
        interpreter.GridExecutor(interpreted(self.fn), self.arg_names, grid)(*args, **kwargs)

    # Once, where Triton would at every launch. It patches the modules that a function can see.
    patches = [interpreter._patch_lang(fn.fn) for fn in (attend, tl.sum)]
    # Triton 3.6 calls int() on an array of one number, which NumPy 2.4 refuses.
    patches[-1].set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
    monkeypatch.setattr(interpreter, "_patch_lang", lambda fn: interpreter._LangPatchScope())
    # A compiled kernel does not check for overflow either, and the checks triple the time.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    _add_bfloat16(monkeypatch)
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(
        JITFunction, "__call__", lambda self, *a, **k: interpreted(self.fn)(*a, **k)
    )
    try:
        with np.errstate(over="ignore"):  # A sigmoid passes through infinity on its way to 0.
            yield
    finally:
        for patch in reversed(patches):
            patch.restore()


def _add_bfloat16(monkeypatch):
    """The interpreter holds bfloat16 as integers. It multiplies those, and rounds toward zero."""
    import torch
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, handle, kind):
        if kind.scalar != tl.bfloat16:
            return cast(self, widen(handle), kind)
        rounded = torch.tensor(handle.data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(self, left, right, *others):
        return dot(self, widen(left), widen(right), *others)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", widening_dot)
