"""Quotients and remainders."""

from __future__ import annotations

from functools import partial

from plait import ops
from plait.frontends.torch.operators.operands import (
    Operand,
    decline_if,
    factor,
    is_float,
    is_scalar,
    working,
)
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import Value
from plait.ops import Builder
from plait.ops.division import checked_divisor
from plait.ops.elementwise import Mod, Round, Xor


@lowers("trunc.default")
def truncate(c: AtenCall, x: Value) -> Value:
    b = c.b
    return b.where(x < 0, b.apply(ops.Ceil(), x), b.apply(ops.Floor(), x)) if is_float(x) else x


def _divisor(c: AtenCall, y: Value) -> Value:
    is_zero = y.data is not None and not y.data.all()
    decline_if(is_zero and not is_float(y), "it divides integers by zero")
    return checked_divisor(c.b, y)


def _floor_quotient(b: Builder, x: Value, y: Value) -> Value:
    """From the exact remainder, since a rounded quotient may reach the next whole number."""
    rest = b.apply(Mod(floored=False), x, y)
    quotient = (x - rest if is_float(x) else x) / y
    is_inexact = ~b.elementwise(ops.Equal(), rest, 0)
    is_negative = b.apply(Xor(), rest < 0, y < 0)
    quotient = b.where(is_inexact & is_negative, quotient - 1, quotient)
    if not is_float(x):
        return quotient
    return b.where(b.elementwise(ops.Equal(), y, 0), x / y, b.apply(Round(), quotient))


@lowers("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def divide(c: AtenCall, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Value:
    b, x, divisor = c.b, working(c, x), _divisor(c, factor(c, y))
    if rounding_mode == "floor":
        return c.operand(_floor_quotient(b, x, divisor))
    quotient = x / divisor
    if rounding_mode == "trunc":
        # PyTorch rounds to 16 bits before it truncates, unless the divisor is a scalar.
        quotient = truncate(c, quotient if is_scalar(y) else c.operand(quotient))
    return c.operand(quotient)


def remainder(floored: bool, c: AtenCall, x: Operand, y: Operand) -> Value:
    return c.operand(c.b.apply(Mod(floored), working(c, x), _divisor(c, working(c, y))))


lowers("floor_divide.default", "floor_divide.Scalar")(partial(divide, rounding_mode="floor"))
lowers("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")(partial(remainder, True))
lowers("fmod.Tensor", "fmod.Scalar")(partial(remainder, False))
