"""These tests run on a GPU if there is one, and else in Triton's interpreter."""

import functools
import logging
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")


def pytest_runtest_setup(item):
    import torch

    pytest.importorskip("triton", reason="Triton is for Linux only")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def device(monkeypatch):
    """The GPU, or the CPU as a stand-in on which a graph's replay just does the work again."""
    import torch

    from scaffold.workers.engine.gpu import graphs as gpu_graphs

    monkeypatch.setattr(gpu_graphs, "_warned", set())
    with torch.no_grad():
        if torch.cuda.is_available():
            yield torch.device("cuda", 0)
            return
        monkeypatch.setattr(gpu_graphs, "capturing", lambda _: nullcontext(lambda work: work))
        with _interpreter(monkeypatch):
            yield torch.device("cpu")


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
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(
        JITFunction, "__call__", lambda self, *a, **k: interpreted(self.fn)(*a, **k)
    )
    try:
        yield
    finally:
        for patch in reversed(patches):
            patch.restore()
