"""Transcendental functions on vectors of float32, and the C library's for all else.

The coefficients of exp, erf and tanh are minimax fits of the relative error, and the others are
Taylor's. The stated bounds are on the relative error of the whole float32 computation, on every
target, and the tests hold the code to them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from plait.backends.cpu.dsl import Expr, Function
from plait.ir import F32, F64, I32, I64

_EXP = (1.0, 0.9999997, 0.49999148, 0.16667637, 0.041898098, 0.008290283)
_ERF_NUMERATOR = (1.1283791, 0.18789993, 0.052479994, 0.003674023, 0.00028567636, 2.1082571e-06)
_ERF_DENOMINATOR = (1.0, 0.49985486, 0.11312988, 0.014785079, 0.0011455223, 3.873176e-05)
_TANH_NUMERATOR = (1.0, 0.13400468, 0.0035187465, 2.0993873e-05, 1.38976874e-08)
_TANH_DENOMINATOR = (1.0, 0.46733788, 0.025964903, 0.0003323652, 7.99655e-07)
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(12))
_SIN_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))
_ATANH_SERIES = tuple(2 / (2 * n + 3) for n in range(7))

# Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits. With 127 more, those
# bits are the exponent field of its power of two.
_ROUNDER = 1.5 * 2**23 + 127
# ln 2 in two parts. The first has few enough bits that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# The same for doubles, and for pi. The sine of the double nearest to pi is what that lacks.
_WIDE_ROUNDER = 1.5 * 2**52
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_LARGEST_ANGLE = 2.0**22


def exp(f: Function, x: Expr) -> Expr:
    """Within 3e-7, or one step for a subnormal result. Overflows to infinity."""
    fraction, rounded = _split_exp(f, f.minimum(f.maximum(x, -105), 89))
    # The power of two comes in two halves, as it may be too large or small for one float.
    power = rounded.reinterpret(I32) - f.lift(_ROUNDER, F32).reinterpret(I32)
    half = power >> 1
    for part in (half, power - half):
        fraction *= ((part + 127) << 23).reinterpret(F32)
    return fraction


def decay(f: Function, x: Expr) -> Expr:
    """exp(x) for x <= 0, within 3e-7 down to -87. From -88 on, its power of two is zero."""
    fraction, rounded = _split_exp(f, f.maximum(x, -88))
    return fraction * (rounded.reinterpret(I32) << 23).reinterpret(F32)


def sigmoid(f: Function, x: Expr) -> Expr:
    """Within 4e-7. It is zero below -88, where the power of two has become infinity."""
    fraction, rounded = _split_exp(f, -f.minimum(f.maximum(x, -89), 87))
    return 1 / f.fma(fraction, (rounded.reinterpret(I32) << 23).reinterpret(F32), 1)


def erf(f: Function, x: Expr) -> Expr:
    """Within 5e-7 for a normal x, and exactly ±1 far out."""
    return _saturating(f, x, 3.85, _ERF_NUMERATOR, _ERF_DENOMINATOR)


def tanh(f: Function, x: Expr) -> Expr:
    """Within 5e-7 for a normal x, and exactly ±1 far out."""
    return _saturating(f, x, 8.7, _TANH_NUMERATOR, _TANH_DENOMINATOR)


def expm1(f: Function, x: Expr) -> Expr:
    """Within 5e-7."""
    return f.select(abs(x) < 1, x * _horner(f, x, _EXP_SERIES[1:]), exp(f, x) - 1)


def log(f: Function, x: Expr) -> Expr:
    """Within 2e-7, for subnormals too."""
    tiny = x < 2.0**-126
    power, rest = _split_log(f, f.select(tiny, x * 2.0**23, x), terms=4)
    power = f.select(tiny, power - 23, power)
    return _with_edges_of_log(f, x, f.fma(power, _LN2_HIGH, f.fma(power, _LN2_LOW, rest)))


def log1p(f: Function, x: Expr) -> Expr:
    """Within 2e-7. What rounding takes from 1 + x is put back through the derivative."""
    rounded = x + 1
    lost = f.select((rounded > 0) & (rounded < 2.0**24), (x - (rounded - 1)) / rounded, 0)
    return f.select(x == 0, x, log(f, rounded) + lost)


def power(f: Function, x: Expr, y: Expr) -> Expr:
    """Within 7e-8, and so exact where a float can be. Special values are as in C.

    It works in float64, since the exponential magnifies an error in y log x a hundredfold.
    """
    size = abs(x).astype(F64)
    twos, rest = _split_log(f, size, terms=7)
    logarithm = _with_edges_of_log(f, size, f.fma(twos, math.log(2), rest))
    product = f.minimum(f.maximum(logarithm * y.astype(F64), -110), 90)
    rounded = f.fma(product, 1 / math.log(2), _WIDE_ROUNDER + 1023)
    reduced = f.fma(rounded - (_WIDE_ROUNDER + 1023), -math.log(2), product)
    scale = (rounded.reinterpret(I64) << 52).reinterpret(F64)
    result = (_horner(f, reduced, _EXP_SERIES[:9]) * scale).astype(F32)

    whole, half = y.floor() == y, y * 0.5
    result = f.select((y == 0) | (x == 1) | ((x == -1) & whole), 1, result)
    result = f.select(whole & (half.floor() != half), result.intrinsic("copysign", x), result)
    return f.select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)


def sin(f: Function, x: Expr) -> Expr:
    """Within 7e-8 for any x, even beside a zero of the function."""
    return _sinusoid(f, x, "sin", half_turns=0)


def cos(f: Function, x: Expr) -> Expr:
    """Within 7e-8 for any x, even beside a zero of the function."""
    return _sinusoid(f, x, "cos", half_turns=0.5)


def from_library(f: Function, name: str, *operands: Expr) -> Expr:
    """A function of the C library, in float64, one lane at a time."""
    wide = [operand.astype(F64) for operand in operands]
    result = f.variable(wide[0])
    for lane in f.range(wide[0].lanes):
        first, *others = (operand.lane(lane) for operand in wide)
        result.value = result.value.with_lane(lane, first.call(name, *others))
    return result.value.astype(operands[0].dtype)


def _sinusoid(f: Function, x: Expr, name: str, half_turns: float) -> Expr:
    """sin(x + pi * half_turns). Huge angles need more digits of pi, and go to the C library."""
    angle = x.astype(F64)
    rounded = f.fma(angle, 1 / math.pi, half_turns) + _WIDE_ROUNDER
    turns = rounded - _WIDE_ROUNDER - half_turns
    reduced = f.fma(turns, -_PI_LOW, f.fma(turns, -_PI_HIGH, angle))
    sine = reduced * _horner(f, reduced * reduced, _SIN_SERIES)
    signed = sine.reinterpret(I64) ^ rounded.reinterpret(I64) << 63
    result, huge = f.variable(signed.reinterpret(F64).astype(F32)), abs(x) > _LARGEST_ANGLE
    with f.when(f.across(huge.astype(I32), Expr.__or__) != 0):
        result.value = f.select(huge, from_library(f, name, x), result.value)
    return result.value


def _split_log(f: Function, x: Expr, terms: int) -> tuple[Expr, Expr]:
    """n and log(x / 2**n), for a normal x, where the quotient is within a factor √2 of one."""
    word, places = (I32, 23) if x.dtype == F32 else (I64, 52)
    bits = x.reinterpret(word)
    power = (bits - f.lift(math.sqrt(0.5), x.dtype).reinterpret(word)) >> places
    excess = (bits - (power << places)).reinterpret(x.dtype) - 1
    # log(1 + e) is 2 atanh(s). Written as e less a correction, it keeps the digits of e.
    s = excess / (excess + 2)
    square = s * s
    tail = square * _horner(f, square, _ATANH_SERIES[:terms])
    return power.astype(I32).astype(x.dtype), f.fma(s, tail - excess, excess)


def _with_edges_of_log(f: Function, x: Expr, ordinary: Expr) -> Expr:
    edge = f.select(x == 0, -math.inf, f.select(x < 0, math.nan, x))
    return f.select((x > 0) & (x < math.inf), ordinary, edge)


def _split_exp(f: Function, x: Expr) -> tuple[Expr, Expr]:
    """exp(x) / 2**n and n + _ROUNDER, where n is the integer nearest to x / ln 2."""
    rounded = f.fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    return _horner(f, f.fma(n, -_LN2_LOW, f.fma(n, -_LN2_HIGH, x)), _EXP), rounded


def _saturating(
    f: Function, x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Expr:
    """x P(x²) / Q(x²). Past `limit` the ratio is held, so that the result outgrows 1 and is cut."""
    square = f.minimum(x * x, limit * limit)
    ratio = x * _horner(f, square, numerator) / _horner(f, square, denominator)
    return f.minimum(f.maximum(ratio, -1), 1)


def _horner(f: Function, x: Expr, coefficients: Sequence[float]) -> Expr:
    total = f.lift(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = f.fma(total, x, coefficient)
    return total
