"""Quotients, remainders, shifts and powers, defined for every operand. None raises a signal."""

from __future__ import annotations

import math
from functools import reduce

from plait.backends.cpu.dsl import Expr, Function
from plait.backends.cpu.kernels import approximations
from plait.ir import F32, elements


def divide(f: Function, a: Expr, b: Expr) -> Expr:
    if a.dtype.kind == "f":
        return a / b
    # Dividing by zero, or the lowest integer by -1, would raise a signal.
    negates = (b == -1) & (a.dtype.kind == "i")
    quotient = a / f.select((b == 0) | negates, 1, b)
    return f.select(b == 0, 0, f.select(negates, -a, quotient))


def remainder(f: Function, a: Expr, b: Expr, floored: bool) -> Expr:
    floating = a.dtype.kind == "f"
    if floating:
        rest = approximations.from_library(f, "fmod", a, b)
    else:
        rest = f.select(b == 0, 0, a - divide(f, a, b) * b)
    if not floored:
        return rest
    rest = f.select((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    return rest.intrinsic("copysign", b) if floating else rest


def shift(f: Function, x: Expr, amount: Expr, left: bool) -> Expr:
    last = 8 * x.dtype.itemsize - 1
    inside = amount.reinterpret(elements.bits(x.dtype)) <= last
    amount = f.select(inside, amount, last)
    if left:
        return f.select(inside, x << amount, 0)
    return x >> amount if x.dtype.kind == "i" else f.select(inside, x >> amount, 0)


def power(f: Function, x: Expr, y: Expr) -> Expr:
    if x.dtype.kind != "f":
        return _integer_power(f, x, y)
    if y.number in (1, 2, 3, 4):
        return reduce(Expr.__mul__, [x] * int(y.number))
    if y.number == -1:
        return 1 / x
    if y.number in (0.5, -0.5):
        root = f.select(x == -math.inf, math.inf, abs(x.sqrt()))
        return root if y.number > 0 else 1 / root
    if x.dtype == F32:
        return approximations.power(f, x, y)
    return approximations.from_library(f, "pow", x, y)


def _integer_power(f: Function, x: Expr, n: Expr) -> Expr:
    """By squaring, until every lane has used up its exponent."""
    result = f.variable(f.lift(1, x.dtype).spread(x.lanes))
    square, bits_left = f.variable(x), f.variable(f.select(n < 0, n & 1, n))
    for _ in f.as_long_as(lambda: f.across(bits_left.value, Expr.__or__) != 0):
        odd = (bits_left.value & 1) == 1
        result.value = f.select(odd, result.value * square.value, result.value)
        square.value *= square.value
        bits_left.value >>= 1
    return f.select((n < 0) & (abs(x) != 1), 0, result.value)
