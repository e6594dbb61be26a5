"""The structures of the C kernels, field for field. native/ says what each field means.

A structure holds bare addresses, so whoever fills one must keep the tensors alive.
"""

from ctypes import Structure, c_float, c_long, c_void_p
from typing import Any

from torch import Tensor

from scaffold.workers.engine.model import plan as plans


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields((c_void_p, "panels bias"), (c_long, "kind inputs outputs panel_bytes"))


class Projection(Structure):
    _fields_ = _fields((Matrix * 3, "parts"), (c_long, "count"))


class Operand(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_long, "stride"))

    @staticmethod
    def words(inputs: int) -> int:
        """The stride for rows of this many inputs: a header, and whole groups."""
        return 16 + -(-inputs // 64) * 64


_TABLES = "positions slot_mapping rows keys parts bounds blocks"


class Plan(Structure):
    _fields_ = _fields((c_void_p, _TABLES), (c_long, "window block_count"))

    @classmethod
    def of(cls, plan: plans.Plan) -> "Plan":
        tables = (getattr(plan, name).ctypes.data for name in _TABLES.split())
        return cls(*tables, plan.window, len(plan.blocks))


class Attention(Structure):
    _fields_ = _fields(
        (Plan, "plan"),
        (c_long, "heads key_heads key_size value_size"),
        (c_void_p, "queries pool sinks partial lse"),
        (c_float, "scale softcap"),
    )


class Norm(Structure):
    _fields_ = _fields((c_void_p, "weight"), (c_float, "epsilon"))


class Layer(Structure):
    _fields_ = _fields(
        (Norm, "attention_norm query_norm key_norm mlp_norm"),
        (Projection, "qkv out gate_up down"),
        (c_void_p, "pool"),
        (c_long, "plan rotates"),
        (c_float, "scale"),
    )


class Decoder(Structure):
    _fields_ = _fields(
        (Matrix, "embedding"),
        (Projection, "head"),
        (Norm, "norm"),
        (c_void_p, "layers frequencies"),
        (c_long, "layer_count heads key_heads head_size pairs is_gelu"),
        (c_float, "embedding_scale residual_scale logit_scale rope_scale"),
    )


class Step(Structure):
    _fields_ = _fields(
        (c_void_p, "decoder plans tokens outputs"),
        (c_long, "rows output_count width"),
        (c_void_p, "hidden states turns partial lse logits queries"),
        (Operand, "operand"),
    )


class LinearCall(Structure):
    _fields_ = _fields(
        (Projection, "projection"), (Operand, "operand"), (c_void_p, "x y sums"), (c_long, "rows")
    )


class AttentionCall(Structure):
    _fields_ = _fields((Attention, "attention"), (c_void_p, "keys values output"), (c_long, "rows"))
