"""Makes packed weights the only copy in a model that the engine loaded itself.

Each large weight is replaced by a `PackedWeight`, which stands in for the tensor where transformers
and the engine use it: in a forward pass, in the state dict, and in an update. So the start-up check
still runs transformers' own code, and the fingerprint is that of the weights as they were loaded.
"""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from scaffold.workers.engine.cpu.matrix import Arena, Matrix
from scaffold.workers.shared.pretrained import summarise


class PackedWeight(Matrix):
    """`dtype` is the model's, which may be wider than what is stored."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, columns: int, **options: Any) -> None:
        self.dtype = dtype
        super().__init__(weight, columns, **options)

    def fill(self, weight: Tensor) -> None:
        self.summary = summarise(weight.to(self.dtype))
        super().fill(weight)

    def copy_(self, weight: Tensor) -> None:
        self.fill(weight.detach().to("cpu", self.dtype))

    def detach(self) -> Self:
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """The plain twin of the kernels. It unpacks a piece at a time."""
        if func is functional.embedding:
            ids, weight = args[:2]
            return weight.rows(ids).to(weight.dtype)
        if func is functional.linear:
            x, weight, bias = args
            # Pieces kept in a list would lie between the freed ones, and the heap would grow.
            wide, done = x.float(), 0
            y = wide.new_empty(*x.shape[:-1], weight.shape[0])
            for rows in weight.chunks():
                y[..., done : done + len(rows)] = wide @ rows.float().T
                done += len(rows)
            return (y if bias is None else y + bias).to(x.dtype)
        return NotImplemented


def compact(model: Any, dtype: torch.dtype, columns: int, *, quantised: bool) -> None:
    """Pack the weights one by one, each giving up its memory. The rest are converted to `dtype`.

    Only the layers are quantised. An int8 head would change the top token half as often again.
    """
    users: dict[int, list[Any]] = {}  # An embedding may be the head as well.
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            users.setdefault(module.weight.data_ptr(), []).append(module)
    arena = Arena(sum(weight.nbytes for weight in model.parameters()) * 17 // 16)
    # The largest first, since its summary needs room for one more copy.
    for modules in sorted(users.values(), key=lambda modules: -modules[0].weight.numel()):
        weight = modules[0].weight.detach()
        rounds = quantised and modules[0] not in (model.model.embed_tokens, model.lm_head)
        packed = PackedWeight(weight, dtype, columns, quantised=rounds, arena=arena)
        for module in modules:
            del module.weight
            module.weight = packed
            module.register_state_dict_post_hook(_list_packed_weight)
        _give_up_pages(weight)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype, copy=True)  # Or it would keep the file mapped.


def expand(model: Any) -> None:
    """Give the model ordinary weights again, for a path that has no use for packed ones."""
    plain: dict[PackedWeight, nn.Parameter] = {}
    for module in model.modules():
        if isinstance(packed := vars(module).get("weight"), PackedWeight):
            if packed not in plain:
                plain[packed] = nn.Parameter(torch.cat(list(packed.chunks())).to(packed.dtype))
            del module.weight
            module.weight = plain[packed]


def _list_packed_weight(module: Any, state: Any, prefix: str, metadata: Any) -> None:
    if isinstance(module.weight, PackedWeight):
        state[f"{prefix}weight"] = module.weight
        if f"{prefix}bias" in state:  # The fingerprint depends on the order.
            state.move_to_end(f"{prefix}bias")


def _give_up_pages(weight: Tensor) -> None:
    """A loaded weight is a view of its mapped file, whose pages would stay until the last goes."""
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    libc = ctypes.CDLL(None)
    if size > 0:
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    if hasattr(libc, "malloc_trim"):  # glibc would keep up to a gigabyte of packing's leftovers.
        libc.malloc_trim(0)
