"""Linear layers on weights that are laid out once for the processor. The plain one is torch's."""

from collections.abc import Callable
from ctypes import CDLL

import torch
from torch import Tensor
from torch.nn.functional import pad

Linear = Callable[[Tensor], Tensor]
Pack = Callable[[Tensor, Tensor | None], Linear]
"""Takes a weight [outputs, inputs] and a bias."""


class PanelLinear:
    """The Python side of linear.c."""

    def __init__(self, kernels: CDLL, weight: Tensor, bias: Tensor | None) -> None:
        self._run = kernels.linear
        self._dtype = weight.dtype
        self._outputs, self._inputs = weight.shape
        columns = kernels.panel_columns()
        words = pad(weight, (0, 0, 0, -self._outputs % columns)).contiguous().view(torch.int32)
        self._depth = words.shape[1]
        self._panels = words.view(-1, columns, self._depth).transpose(1, 2).contiguous()
        self._bias = None if bias is None else bias.to(weight.dtype).contiguous()
        bias_pointer = None if self._bias is None else self._bias.data_ptr()
        self._pointers = (self._panels.data_ptr(), bias_pointer)

    def __call__(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        if x.dtype != self._dtype or inputs != self._inputs:  # C would read past its end.
            raise ValueError(
                f"Expected {self._inputs} of {self._dtype}, not {inputs} of {x.dtype}."
            )
        x = x.contiguous()
        y = x.new_empty((*leading, self._outputs))
        rows = x.numel() // inputs
        self._run(x.data_ptr(), *self._pointers, y.data_ptr(), rows, self._depth, self._outputs)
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
