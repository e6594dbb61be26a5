"""Where a local model runs, in which dtype, and how much memory it has there."""

import gc
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

from scaffold.core.base.errors import ConfigError

_CGROUP = Path("/sys/fs/cgroup")

_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}


def pick_device(device: Any = None) -> torch.device:
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if device in (None, "auto"):
        return torch.device(next((kind for kind in usable if usable[kind]), "cpu"))
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f"{device!r} is no device. Use 'cpu', 'cuda', 'cuda:1', 'mps'.") from None
    if not usable.get(chosen.type, True):
        raise ConfigError(f"torch finds no {chosen.type} device on this machine.")
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"There is no {chosen}: torch finds {count}, counted from cuda:0.")
    return chosen


def pick_dtype(dtype: Any, device: torch.device) -> torch.dtype:
    """By default bf16 where the hardware has it. A CPU that emulates it is up to 100x slower."""
    if dtype in _DTYPES.values():
        return dtype  # type: ignore[no-any-return]
    if dtype not in (None, "auto"):
        if dtype not in _DTYPES:
            raise ConfigError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}.")
        return _DTYPES[dtype]
    if device.type == "cpu":
        return torch.bfloat16 if _cpu_has_bf16() else torch.float32
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float16


def _cpu_has_bf16() -> bool:
    # oneDNN also claims bf16 on AVX-512 processors where it only emulates it.
    check = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return check is not None and bool(check())


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception of its own for it."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def check_still_works(device: torch.device) -> None:
    """Raise after a CUDA error such as an illegal access, which lasts as long as the process."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def card_of(device: torch.device) -> int | None:
    """The index of a GPU that has memory of its own."""
    return (device.index or 0) if device.type == "cuda" else None


def empty_reserve() -> None:
    """Hand the GPU memory that torch holds but does not use back to the driver."""
    gc.collect()  # A closed worker may still hold its pool.
    torch.cuda.empty_cache()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        empty_reserve()
        return int(torch.cuda.mem_get_info(device)[0])
    return min(psutil.virtual_memory().available, _container_room())


def _container_room() -> int:
    """psutil sees the whole host, and a container that goes past its own limit is killed."""
    try:
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))["anon"]
        return max(0, int((_CGROUP / "memory.max").read_text()) - int(used))
    except (OSError, KeyError, ValueError):  # No cgroup v2, or the limit is "max".
        return sys.maxsize
