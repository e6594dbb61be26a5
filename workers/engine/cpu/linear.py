"""Linear layers on weights that are laid out once for the processor. The plain one is torch's."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from scaffold.workers.engine.cpu import structs
from scaffold.workers.engine.cpu.matrix import Matrix

Linear = Callable[[Tensor], Tensor]
Pack = Callable[[Tensor, Tensor | None], Linear]
"""Takes a weight [outputs, inputs] and a bias."""


class PanelLinear:
    """The C product, for a model that otherwise runs in PyTorch."""

    def __init__(self, kernels: ctypes.CDLL, weight: Tensor, bias: Tensor | None) -> None:
        self._run = kernels.run_linear
        self._dtype = weight.dtype
        self._matrix = Matrix(weight.detach(), kernels.panel_columns())
        self._bias = None if bias is None else bias.float().contiguous()
        self._projection = structs.Projection((self._matrix.struct(self._bias),), 1)

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self._matrix.shape
        if x.dtype != self._dtype or x.shape[-1] != inputs:  # C would read past its end.
            raise ValueError(f"Expected {inputs} of {self._dtype}, not {x.shape[-1]} of {x.dtype}.")
        x, rows, stride = x.contiguous(), x.numel() // inputs, structs.Operand.words(inputs)
        y = x.new_empty((*x.shape[:-1], outputs))
        sums = y if y.dtype == torch.float32 else torch.empty_like(y, dtype=torch.float32)
        operand = sums.new_empty(rows, stride)
        call = structs.LinearCall(
            self._projection,
            structs.Operand(operand.data_ptr(), stride),
            *map(structs.address, (x, y, sums)),
            rows,
        )
        self._run(torch.get_num_threads(), ctypes.byref(call))
        return y


class OneDnnLinear:
    """Needs no compiler and can use AMX, but these operations are private to torch."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)
        self._bias = bias
        self._run = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = self._run(x, self._weight, self._bias, "none", [], "")
        return y

    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        if not torch.backends.mkldnn.is_available():
            return False
        return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class PackedLinear(torch.nn.Module):
    """Stands in for a linear layer. Its weights stay visible, since some models look at them."""

    def __init__(self, original: torch.nn.Module, linear: Linear) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self._linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x)
