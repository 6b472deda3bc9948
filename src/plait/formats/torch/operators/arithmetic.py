"""Element-wise arithmetic. Operands are promoted to the type that PyTorch gives the result."""

from __future__ import annotations

import math
from functools import partial

from plait import ops
from plait.formats.torch.operators.operands import (
    Operand,
    Scalar,
    decline_if,
    is_float,
    scaled,
    widen,
    working,
)
from plait.formats.torch.registry import Call, lowers
from plait.ir import F64, I64, Op, Poly, Value, dims
from plait.ops import Builder
from plait.ops.elementwise import Expm1, Log1p, Mod, Round, Trigonometric, Xor
from plait.ops.resize import less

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
    "mul.Tensor": ops.Mul(),
    "mul.Scalar": ops.Mul(),
    "maximum.default": ops.Max(),
    "minimum.default": ops.Min(),
    "pow.Tensor_Tensor": ops.Pow(),
    "pow.Scalar": ops.Pow(),
}


def unary(op: Op, c: Call, x: Value) -> Value:
    return c.operand(c.b.apply(op, working(c, x)))


def binary(op: Op, c: Call, x: Operand, y: Operand) -> Value:
    return c.operand(c.b.apply(op, working(c, x), working(c, y)))


def rounding(op: Op, c: Call, x: Value) -> Value:
    return unary(op, c, x) if is_float(x) else x


def logarithm(base: int, c: Call, x: Value) -> Value:
    """In float64, so that the powers of the base give whole numbers."""
    natural = c.b.apply(ops.Log(), c.b.cast(working(c, x), F64))
    return c.operand(c.b.div(natural, math.log(base)))


@lowers("add.Tensor", "add.Scalar")
def add(c: Call, x: Operand, y: Operand, alpha: Scalar = 1) -> Value:
    return c.operand(c.b.add(working(c, x), scaled(c, working(c, y), alpha)))


@lowers("sub.Tensor", "sub.Scalar")
def subtract(c: Call, x: Operand, y: Operand, alpha: Scalar = 1) -> Value:
    return c.operand(c.b.sub(working(c, x), scaled(c, working(c, y), alpha)))


@lowers("neg.default")
def negate(c: Call, x: Value) -> Value:
    return c.b.sub(0, x) if x.dtype.kind == "u" else c.b.apply(ops.Neg(), x)


@lowers("reciprocal.default")
def reciprocal(c: Call, x: Value) -> Value:
    return binary(ops.Div(), c, 1, x)


@lowers("rsqrt.default")
def inverse_root(c: Call, x: Value) -> Value:
    return c.operand(c.b.div(1, c.b.sqrt(working(c, x))))


@lowers("exp2.default")
def exp2(c: Call, x: Value) -> Value:
    return binary(ops.Pow(), c, 2, x)


@lowers("pow.Tensor_Scalar")
def power(c: Call, x: Value, exponent: Scalar) -> Value:
    """PyTorch takes roots for ±0.5, which differ from powers at -0 and -inf."""
    if exponent in (0.5, -0.5):
        return unary(ops.Sqrt(), c, x) if exponent == 0.5 else inverse_root(c, x)
    return binary(ops.Pow(), c, x, exponent)


def _truncated(b: Builder, x: Value) -> Value:
    return b.where(less(b, x, 0), b.apply(ops.Ceil(), x), b.apply(ops.Floor(), x))


@lowers("trunc.default")
def truncate(c: Call, x: Value) -> Value:
    return _truncated(c.b, x) if is_float(x) else x


@lowers("sign.default")
def sign(c: Call, x: Value) -> Value:
    b, x = c.b, widen(c.b, x)
    return c.operand(b.sub(b.cast(less(b, 0, x), x.dtype), b.cast(less(b, x, 0), x.dtype)))


def _divisor(c: Call, given: Operand) -> Value:
    """An integer zero is an error, as in PyTorch, where the IR's division would give zero."""
    b, y = c.b, working(c, given)
    if is_float(y) or (y.data is not None and y.data.all()):
        return y
    decline_if(y.data is not None, "it divides integers by zero")
    if isinstance(given, Poly) and y.dtype == I64:
        b.need.at_most(1, dims.maximum(given, -given), "expected a divisor of {} or more, found {}")
        return y
    # Only an index can fail on data, so a zero looks beyond a table of one element.
    is_zero = b.cast(b.elementwise(ops.Equal(), y, 0), I64)
    return b.add(y, b.apply(ops.Gather(0), b.constant([0], y.dtype), is_zero))


def _floor_quotient(b: Builder, x: Value, y: Value) -> Value:
    """From the exact remainder, since a rounded quotient may reach the next whole number."""
    rest = b.apply(Mod(floored=False), x, y)
    quotient = b.div(b.sub(x, rest) if is_float(x) else x, y)
    is_inexact = b.apply(ops.Not(), b.elementwise(ops.Equal(), rest, 0))
    is_negative = b.apply(Xor(), less(b, rest, 0), less(b, y, 0))
    quotient = b.where(b.apply(ops.And(), is_inexact, is_negative), b.sub(quotient, 1), quotient)
    if not is_float(x):
        return quotient
    return b.where(b.elementwise(ops.Equal(), y, 0), b.div(x, y), b.apply(Round(), quotient))


@lowers("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def divide(c: Call, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Value:
    b, x, y = c.b, working(c, x), _divisor(c, y)
    if rounding_mode == "floor":
        return c.operand(_floor_quotient(b, x, y))
    quotient = c.operand(b.div(x, y))
    return truncate(c, quotient) if rounding_mode == "trunc" else quotient


@lowers("floor_divide.default", "floor_divide.Scalar")
def floor_divide(c: Call, x: Operand, y: Operand) -> Value:
    return divide(c, x, y, rounding_mode="floor")


def remainder(floored: bool, c: Call, x: Operand, y: Operand) -> Value:
    return c.operand(c.b.apply(Mod(floored), working(c, x), _divisor(c, y)))


@lowers("clamp.default", "clamp.Tensor")
def clamp(c: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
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
lowers("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")(partial(remainder, True))
lowers("fmod.Tensor", "fmod.Scalar")(partial(remainder, False))
