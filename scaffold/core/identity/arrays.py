"""Hashes tensors by content, without copying a model off its device each time."""

import hashlib
import weakref
from typing import Any

_known: dict[int, tuple[object, bytes]] = {}


def tensor_digest(tensor: Any) -> bytes:
    import torch

    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    is_aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0 and len(data) > 0
    words = data.view(torch.int32) if is_aligned else data
    # A write through `.data` or NumPy leaves the version as it was, so the values are summed too.
    version = None if tensor.is_inference() else tensor._version
    sample = data[:: len(data) // 64 | 1].tolist()
    state = (version, tensor.data_ptr(), words.sum(dtype=words.dtype).item(), sample)
    key = id(tensor)
    if key not in _known:
        weakref.finalize(tensor, _known.pop, key, None)
    if key not in _known or _known[key][0] != state or len(data) < 1 << 20:
        _known[key] = (state, hashlib.sha256(data.cpu().numpy()).digest())
    return _known[key][1]
