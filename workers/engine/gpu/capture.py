"""Records GPU work as CUDA graphs, and tells beforehand which work cannot be recorded."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Work = Callable[[], object]
Capture = Callable[[Work], Work]
"""Takes work that reads and writes fixed tensors, and returns its replay."""

# torch allows a process one capture at a time, and a replay touches the random generator, which
# some versions refuse during anyone's capture.
_GRAPHS = threading.RLock()
_BROKEN: list[object] = []  # torch's allocators may go on pointing at a graph that failed.


class HostReads(TorchDispatchMode):
    """Notes this thread's operations that make the host wait for a result from the GPU."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _reads_on_host(func, args):
            self.found.add(func.name())
        return func(*args, **(kwargs or {}))


def _reads_on_host(func: Any, args: Any) -> bool:
    if func is torch.ops.aten.index.Tensor:  # It has the tag below whatever its indexes are.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if "grouped_mm" in func.name():  # Without a kernel for it, torch loops over the experts.
        major = torch.cuda.get_device_capability(args[0].device)[0] if args[0].is_cuda else 0
        return args[0].dtype != torch.bfloat16 or major not in (9, 10)
    return (
        torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
    )


@contextmanager
def capturing(device: torch.device) -> Iterator[Capture]:
    """The graphs made within share their memory, so they must replay one at a time."""
    with _GRAPHS, torch.cuda.device(device):
        gc.collect()  # An old graph that was collected during a capture would spoil it.
        torch.cuda.empty_cache()  # Nor can a capture take back the memory that old graphs held.
        yield functools.partial(_capture, _side_stream(device), torch.cuda.graph_pool_handle())


@functools.cache  # cuBLAS keeps a workspace for each stream that it has seen.
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(stream: torch.cuda.Stream, pool: Any, work: Work) -> Work:
    """Not `torch.cuda.graph`, which stays on its own stream when a capture fails."""
    main = torch.cuda.current_stream()
    stream.wait_stream(main)
    try:
        with torch.cuda.stream(stream):
            work()  # Kernels compile and load on first use, which a capture forbids.
            return functools.partial(_replay, _record(work, pool))
    finally:
        main.wait_stream(stream)


def _replay(graph: torch.cuda.CUDAGraph) -> None:
    with _GRAPHS:
        graph.replay()


def _record(work: Work, pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # In the default mode, another worker's step on another thread would fail, and spoil this.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        work()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _BROKEN.append(graph)
            _finish_failed_capture(pool)
            raise
    return graph


def _finish_failed_capture(pool: Any) -> None:
    """Do what `capture_end` leaves undone when it raises, as of torch 2.11."""
    with suppress(RuntimeError):  # Later versions have done this much.
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    # The random generator refuses all use until it has seen some capture end well.
    graph, scratch = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    graph.capture_begin(capture_error_mode="thread_local")
    scratch.add_(1)
    graph.capture_end()
