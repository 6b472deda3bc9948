"""Element-wise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from functools import partial, reduce
from operator import add

import numpy as np

from plait import ops
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import F64, I64, DType, Op, Value, elements
from plait.ops import Builder
from plait.ops.conversion import widened
from plait.ops.division import checked_divisor
from plait.ops.elementwise import Expm1, Log1p, Mod, Round, Shift, Trigonometric, Xor


def _direct(op: Op, b: Builder, *inputs: Value) -> Value:
    return b.apply(op, *inputs)


def _restricted(op: Op, kinds: str, b: Builder, *inputs: Value) -> Value:
    b.need.kind(kinds, *(x.type for x in inputs))
    return b.apply(op, *inputs)


def _swapped(op: Op, b: Builder, x: Value, y: Value) -> Value:
    return b.apply(op, y, x)


def _variadic(op: Op, b: Builder, *inputs: Value) -> Value:
    return reduce(partial(b.apply, op), inputs)


for _op in (
    *(ops.Add(), ops.Sub(), ops.Mul(), ops.Neg(), ops.Abs(), ops.Floor(), ops.Ceil()),
    *(ops.Sqrt(), ops.Exp(), ops.Log(), ops.Sin(), ops.Cos(), ops.Tanh(), ops.Erf(), ops.Sigmoid()),
    *(Round(), Expm1(), Log1p()),
    *(ops.Not(), ops.Equal(), ops.Less()),
):
    lowers(_op.name)(partial(_direct, _op))
for _logic in (ops.And(), ops.Or(), Xor()):
    lowers(_logic.name)(partial(_restricted, _logic, "b"))
    lowers(f"Bitwise{_logic.name}")(partial(_restricted, _logic, "iu"))
for _which in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"):
    lowers(_which.capitalize())(partial(_direct, Trigonometric(_which)))
lowers("LessOrEqual")(partial(_direct, ops.LessEqual()))
lowers("Greater")(partial(_swapped, ops.Less()))
lowers("GreaterOrEqual")(partial(_swapped, ops.LessEqual()))
lowers("Min")(partial(_variadic, ops.Min()))
lowers("Max")(partial(_variadic, ops.Max()))
lowers("Sum")(partial(_variadic, ops.Add()))


@lowers("Mean")
def mean(b: Builder, *inputs: Value) -> Value:
    b.need.kind("f", *(x.type for x in inputs))
    total = reduce(add, (widened(b, x) for x in inputs))
    return b.cast(total / len(inputs), inputs[0].dtype)


@lowers("BitwiseNot")
def bitwise_not(b: Builder, x: Value) -> Value:
    b.need.kind("iu", x.type)
    return b.apply(Xor(), x, b.constant(~np.zeros((), x.dtype)))


@lowers("BitShift")
def bit_shift(b: Builder, x: Value, amount: Value, *, direction: str) -> Value:
    b.need.that(direction in ("LEFT", "RIGHT"), f"{direction!r} is not a direction")
    return b.apply(Shift(left=direction == "LEFT"), x, amount)


@lowers("Sign")
def sign(b: Builder, x: Value) -> Value:
    b.need.kind("iuf", x.type)
    y = b.where(x > 0, 1, x)
    return y if x.dtype.kind == "u" else b.where(x < 0, -1, y)


@lowers("IsNaN")
def is_nan(b: Builder, x: Value) -> Value:
    return b.apply(ops.IsNaN(), widened(b, x))


@lowers("IsInf")
def is_inf(b: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = widened(b, x)
    b.need.kind("f", x.type)
    if detect_negative and detect_positive:
        return b.elementwise(ops.Equal(), b.apply(ops.Abs(), x), math.inf)
    wanted = -math.inf if detect_negative else math.inf if detect_positive else math.nan
    return b.elementwise(ops.Equal(), x, wanted)


@lowers("Mod")
def modulo(b: Builder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    b.need.that(fmod in (0, 1), f"fmod must be 0 or 1, found {fmod}")
    return b.apply(Mod(floored=not fmod), x, checked_divisor(b, y))


@lowers("Div")
def divide(b: Builder, x: Value, y: Value) -> Value:
    return x / checked_divisor(b, y)


@lowers("Pow")
def power(b: Builder, x: Value, exponent: Value) -> Value:
    """Powers of integers are exact until they wrap around. Negative ones round towards zero."""
    b.need.kind("iuf", x.type)
    b.need.kind("iuf", exponent.type)
    work = widened(b, x)
    if work.dtype.kind == "f" and _is_exact_in(exponent, work.dtype):
        return b.cast(b.apply(ops.Pow(), work, b.cast(exponent, work.dtype)), x.dtype)
    if work.dtype.kind != "f" and elements.kind(exponent.dtype) != "f":
        dtype = x.dtype if _is_exact_in(exponent, x.dtype) else I64
        return b.cast(b.apply(ops.Pow(), b.cast(x, dtype), b.cast(exponent, dtype)), x.dtype)
    return b.cast(b.apply(ops.Pow(), b.cast(x, F64), b.cast(exponent, F64)), x.dtype)


def _is_exact_in(value: Value, dtype: DType) -> bool:
    """Rounding an exponent could change its parity, and so the sign of a power."""
    if value.data is None or value.dtype == dtype:
        return np.can_cast(elements.wide(value.dtype), dtype)
    with np.errstate(over="ignore"):
        return bool((value.data.astype(dtype) == value.data.astype(F64)).all())


@lowers("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    b.need.kind("f", x.type)
    return 1 / x


@lowers("Clip")
def float_clip(
    b: Builder, x: Value, *, min: float | None = None, max: float | None = None
) -> Value:
    b.need.kind("f", x.type)
    return clip(b, x, min, max)


@lowers("Clip", since=11)
def clip(
    b: Builder, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    """A bound that is left out is infinite, where ONNX Runtime takes the largest finite number."""
    x = x if min is None else b.maximum(x, min)
    return x if max is None else b.minimum(x, max)
