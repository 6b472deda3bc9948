"""How Triton spells each element-wise op and reduction. Registers hold 16-bit floats as float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from plait import ops
from plait.ir import BOOL, F32, Array, DType, Op, elements
from plait.ops import elementwise as ew
from plait.ops.conversion import BitCast, Widen
from plait.ops.reduce import ReduceProd, highest, lowest


class Reduction(NamedTuple):
    start: Callable[[DType], float]
    combine: str
    across: str  # A block's second axis.


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def literal(data: Array) -> str:
    """As a block of one element."""
    data = data.astype(dtype := elements.wide(data.dtype))
    number = data.item()
    # `tl.full` would drop the sign of a zero.
    if not math.isfinite(number) or (number == 0 and np.signbit(number)):
        return f"{literal(data.view(f'i{dtype.itemsize}'))}.to({type_name(dtype)}, bitcast=True)"
    return f"tl.full((1, 1), {number!r}, {type_name(dtype)})"


def rounded(text: str, dtype: DType) -> str:
    return f"({text}).to({type_name(dtype)}).to(tl.float32)" if elements.is_half(dtype) else text


def _cast(op: ops.Cast, source: DType) -> str:
    if op.dtype == BOOL:
        return "{0} != 0"
    # Triton has no direct way from other types to bfloat16.
    is_direct = op.dtype == np.float16 or not elements.is_half(op.dtype)
    return f"{{0}}.to({type_name(op.dtype if is_direct else F32)})"


def _bit_cast(op: BitCast, source: DType) -> str:
    if BOOL in (op.dtype, source):
        return "{0} != 0" if op.dtype == BOOL else f"{{0}}.to({type_name(op.dtype)})"
    return f"{{0}}.to({type_name(source)}).to({type_name(op.dtype)}, bitcast=True)"


# A text with a place for each argument, or a function of the op and the first argument's type.
SPELLINGS: dict[type[Op], str | Callable[[Any, DType], str] | Reduction] = {
    ops.Add: "{0} + {1}",
    ops.Sub: "{0} - {1}",
    ops.Mul: "{0} * {1}",
    ops.Div: "divide({0}, {1})",
    ew.Mod: lambda op, _: "modulo({0}, {1})" if op.floored else "remainder({0}, {1})",
    ops.Pow: "power({0}, {1})",
    ops.Min: "least({0}, {1})",
    ops.Max: "greatest({0}, {1})",
    ops.Neg: "{0} * -1",  # Triton's minus subtracts from zero, and never gives -0.
    ops.Abs: "tl.abs({0})",
    ops.Floor: "tl.floor({0})",
    ops.Ceil: "tl.ceil({0})",
    ew.Round: "libdevice.rint({0})",
    ops.Sqrt: lambda _, source: "tl.sqrt({0})" if source.itemsize == 8 else "tl.sqrt_rn({0})",
    ops.Exp: "tl.exp({0})",
    ops.Log: "tl.log({0})",
    ew.Expm1: "libdevice.expm1({0})",
    ew.Log1p: "libdevice.log1p({0})",
    ops.Sin: "tl.sin({0})",
    ops.Cos: "tl.cos({0})",
    ops.Tanh: "libdevice.tanh({0})",
    ops.Erf: "tl.erf({0})",
    ew.Trigonometric: lambda op, _: f"libdevice.{op.which}({{0}})",
    ops.Not: "~{0}",
    ops.And: "{0} & {1}",
    ops.Or: "{0} | {1}",
    ew.Xor: "{0} ^ {1}",
    ew.Shift: lambda op, _: f"shift({{0}}, {{1}}, {op.left})",
    ops.Equal: "{0} == {1}",
    ops.Less: "{0} < {1}",
    ops.LessEqual: "{0} <= {1}",
    ops.IsNaN: "{0} != {0}",
    ops.Where: "tl.where({0}, {1}, {2})",
    ops.Cast: _cast,
    BitCast: _bit_cast,
    Widen: "{0}",
    ops.ReduceSum: Reduction(lambda _: 0, "{0} + {1}", "tl.sum({0}, 1, keep_dims=True)"),
    ops.ReduceMean: Reduction(lambda _: 0, "{0} + {1}", "tl.sum({0}, 1, keep_dims=True)"),
    ReduceProd: Reduction(lambda _: 1, "{0} * {1}", "tl.reduce({0}, 1, times, True)"),
    ops.ReduceMax: Reduction(lowest, "greatest({0}, {1})", "tl.reduce({0}, 1, greatest, True)"),
    ops.ReduceMin: Reduction(highest, "least({0}, {1})", "tl.reduce({0}, 1, least, True)"),
}
