"""Element-wise arithmetic. Operands are promoted to the type that PyTorch gives the result."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from plait import ops
from plait.frontends.torch.operators.operands import (
    Operand,
    Scalar,
    decline_if,
    factor,
    is_float,
    scaled,
    widen,
    working,
)
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import F64, Op, Poly, Value, elements
from plait.ops import Builder
from plait.ops.conversion import BitCast
from plait.ops.elementwise import Expm1, Log1p, Round, Trigonometric

_UNARY: dict[str, Op] = {
    "abs": ops.Abs(),
    "cos": ops.Cos(),
    "erf": ops.Erf(),
    "exp": ops.Exp(),
    "expm1": Expm1(),
    "log": ops.Log(),
    "log1p": Log1p(),
    "sigmoid": ops.Sigmoid(),
    "sin": ops.Sin(),
    "sqrt": ops.Sqrt(),
    "tanh": ops.Tanh(),
    **{
        name: Trigonometric(name)
        for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
    },
}
_BINARY: dict[str, Op] = {
    "maximum.default": ops.Max(),
    "minimum.default": ops.Min(),
    "pow.Tensor_Tensor": ops.Pow(),
    "pow.Scalar": ops.Pow(),
}


def unary(op: Op, c: AtenCall, x: Value) -> Value:
    return c.operand(c.b.apply(op, working(c, x)))


def binary(op: Op, c: AtenCall, x: Operand, y: Operand) -> Value:
    return c.operand(c.b.apply(op, working(c, x), working(c, y)))


def rounding(op: Op, c: AtenCall, x: Value) -> Value:
    return unary(op, c, x) if is_float(x) else x


def logarithm(base: int, c: AtenCall, x: Value) -> Value:
    """In float64, so that the powers of the base give whole numbers."""
    natural = c.b.apply(ops.Log(), c.b.cast(working(c, x), F64))
    return c.operand(natural / math.log(base))


@lowers("add.Tensor", "add.Scalar")
def add(c: AtenCall, x: Operand, y: Operand, alpha: Scalar = 1) -> Value:
    return c.operand(working(c, x) + scaled(c, working(c, y), alpha))


@lowers("sub.Tensor", "sub.Scalar")
def subtract(c: AtenCall, x: Operand, y: Operand, alpha: Scalar = 1) -> Value:
    return c.operand(working(c, x) - scaled(c, working(c, y), alpha))


@lowers("mul.Tensor", "mul.Scalar")
def multiply(c: AtenCall, x: Operand, y: Operand) -> Value:
    return c.operand(working(c, x) * factor(c, y))


@lowers("neg.default")
def negate(c: AtenCall, x: Value) -> Value:
    return 0 - x if x.dtype.kind == "u" else -x


@lowers("reciprocal.default")
def reciprocal(c: AtenCall, x: Value) -> Value:
    return binary(ops.Div(), c, 1, x)


@lowers("rsqrt.default")
def inverse_root(c: AtenCall, x: Value) -> Value:
    return c.operand(1 / c.b.sqrt(working(c, x)))


@lowers("exp2.default")
def exp2(c: AtenCall, x: Value) -> Value:
    return binary(ops.Pow(), c, 2, x)


@lowers("pow.Tensor_Scalar")
def power(c: AtenCall, x: Value, exponent: Scalar) -> Value:
    """PyTorch takes roots for ±0.5, which differ from powers at -0 and -inf."""
    is_negative = not isinstance(exponent, Poly) and exponent < 0
    decline_if(is_negative and c.dtype.kind in "iu", "it raises integers to a negative power")
    if exponent in (0.5, -0.5):
        return unary(ops.Sqrt(), c, x) if exponent == 0.5 else inverse_root(c, x)
    return binary(ops.Pow(), c, x, exponent)


@lowers("sign.default")
def sign(c: AtenCall, x: Value) -> Value:
    b, x = c.b, widen(c.b, x)
    return c.operand(b.cast(x > 0, x.dtype) - b.cast(x < 0, x.dtype))


def _has_sign_bit(b: Builder, x: Value) -> Value:
    """True of -0 too."""
    if is_float(x):
        x = b.apply(BitCast(np.dtype(f"i{x.dtype.itemsize}")), x)
    return x < 0


def _with_sign_of(b: Builder, size: Value, x: Value) -> Value:
    return b.where(_has_sign_bit(b, x), -size, size)


@lowers("signbit.default")
def sign_bit(c: AtenCall, x: Value) -> Value:
    return _has_sign_bit(c.b, widen(c.b, x))


@lowers("copysign.Tensor", "copysign.Scalar")
def copy_sign(c: AtenCall, x: Value, y: Operand) -> Value:
    return c.operand(_with_sign_of(c.b, c.b.apply(ops.Abs(), working(c, x)), working(c, y)))


@lowers("atan2.default")
def angle(c: AtenCall, y: Value, x: Value) -> Value:
    b, y, x = c.b, working(c, y), working(c, x)
    rise, run = b.apply(ops.Abs(), y), b.apply(ops.Abs(), x)
    # Two zeros and two infinities have an angle, though they have no quotient.
    slope = b.where(b.apply(ops.Equal(), rise, run), b.cast(rise > 0, x.dtype), rise / run)
    acute = b.apply(Trigonometric("atan"), slope)
    return c.operand(_with_sign_of(b, b.where(_has_sign_bit(b, x), math.pi - acute, acute), y))


def ignoring_nan(op: Op, c: AtenCall, x: Value, y: Value) -> Value:
    b, x, y = c.b, working(c, x), working(c, y)
    x, y = (b.where(b.apply(ops.Equal(), p, p), p, q) for p, q in ((x, y), (y, x)))
    return c.operand(b.apply(op, x, y))


@lowers("clamp.default", "clamp.Tensor")
def clamp(c: AtenCall, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    if c.dtype.kind in "iu":
        least, most = elements.integer_range(c.dtype)
        for bound in (low, high):
            is_beyond = isinstance(bound, int) and not least <= bound <= most
            decline_if(is_beyond, f"a bound is beyond the range of {c.dtype}")
    x = working(c, x)
    x = x if low is None else c.b.maximum(x, working(c, low))
    return c.operand(x if high is None else c.b.minimum(x, working(c, high)))


for _name, _op in _UNARY.items():
    lowers(f"{_name}.default")(partial(unary, _op))
for _name, _op in _BINARY.items():
    lowers(_name)(partial(binary, _op))
for _name, _op in {"floor": ops.Floor(), "ceil": ops.Ceil(), "round": Round()}.items():
    lowers(f"{_name}.default")(partial(rounding, _op))
for _base in (2, 10):
    lowers(f"log{_base}.default")(partial(logarithm, _base))
lowers("fmax.default")(partial(ignoring_nan, ops.Max()))
lowers("fmin.default")(partial(ignoring_nan, ops.Min()))
