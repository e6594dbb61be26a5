"""Copies between the host and a device that make neither wait for the other."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def has_own_queue(device: torch.device) -> bool:
    """Whether the device works while the host goes on, so that reading a result stalls it."""
    return device.type == "cuda"


def send(values: NDArray[Any], device: torch.device) -> Tensor:
    """Only a copy from pinned memory does not wait for the GPU. On a CPU nothing is copied."""
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Download:
    """Starts copying a tensor to the host. `wait` does not wait for work that was queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copied: torch.Event | None = None
        if tensor.is_cuda:
            self._tensor = torch.empty_like(tensor, device="cpu", pin_memory=True)
            self._tensor.copy_(tensor, non_blocking=True)
            self._copied = torch.cuda.current_stream(tensor.device).record_event()
        else:
            self._tensor = tensor

    def wait(self) -> NDArray[Any]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._tensor.cpu().numpy()
