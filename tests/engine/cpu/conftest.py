"""The C kernels, built for each kind of processor that this one can stand in for."""

import pytest
import torch

from scaffold.workers.engine.cpu import attention, library
from tests.engine.cpu.builds import built

# Between them these take every branch of vectors.h, and both kinds of threads. Each is the flags,
# the dtype, and what torch must report of the processor.
BUILDS = {
    "native fp32": (None, torch.float32, None),
    "native bf16": (None, torch.bfloat16, None),
    "avx-512 bf16": (["-march=skylake-avx512", "-fopenmp"], torch.bfloat16, {"AVX512"}),
    "avx2 fp32": (["-march=haswell", "-fopenmp"], torch.float32, {"AVX2", "AVX512"}),
    "portable fp32, no openmp": ([], torch.float32, None),
}


@pytest.fixture(scope="module", params=BUILDS)
def _build(request):
    flags, dtype, needs = BUILDS[request.param]
    native = built(dtype)
    if needs and torch.backends.cpu.get_cpu_capability() not in needs:
        pytest.skip("This processor lacks the instructions.")
    return native if flags is None else library.build(dtype, flags), dtype


@pytest.fixture
def kernels(_build, monkeypatch):
    monkeypatch.setattr(attention, "library", lambda dtype: _build[0])
    torch.manual_seed(0)
    return _build[0]


@pytest.fixture
def dtype(_build):
    return _build[1]
