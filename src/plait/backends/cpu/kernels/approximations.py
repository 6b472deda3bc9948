"""exp, erf and tanh on vectors of float32.

The coefficients are minimax fits of the relative error. The stated bounds are on the relative
error of the whole float32 computation, on every target, and the tests hold the code to them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from plait.backends.cpu.dsl import Expr, Function
from plait.ir import F32, I32

_EXP = (1.0, 0.9999997, 0.49999148, 0.16667637, 0.041898098, 0.008290283)
_ERF_NUMERATOR = (1.1283791, 0.18789993, 0.052479994, 0.003674023, 0.00028567636, 2.1082571e-06)
_ERF_DENOMINATOR = (1.0, 0.49985486, 0.11312988, 0.014785079, 0.0011455223, 3.873176e-05)
_TANH_NUMERATOR = (1.0, 0.13400468, 0.0035187465, 2.0993873e-05, 1.38976874e-08)
_TANH_DENOMINATOR = (1.0, 0.46733788, 0.025964903, 0.0003323652, 7.99655e-07)

# Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits. With 127 more, those
# bits are the exponent field of its power of two.
_ROUNDER = 1.5 * 2**23 + 127
# ln 2 in two parts. The first has few enough bits that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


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
    """exp(x) for x <= 0, within 3e-7. It is zero below -87, since subnormals are slow."""
    fraction, rounded = _split_exp(f, f.maximum(x, -87))
    return f.select(x < -87, 0, fraction * (rounded.reinterpret(I32) << 23).reinterpret(F32))


def erf(f: Function, x: Expr) -> Expr:
    """Within 5e-7 for a normal x, and exactly ±1 far out."""
    return _saturating(f, x, 3.85, _ERF_NUMERATOR, _ERF_DENOMINATOR)


def tanh(f: Function, x: Expr) -> Expr:
    """Within 5e-7 for a normal x, and exactly ±1 far out."""
    return _saturating(f, x, 8.7, _TANH_NUMERATOR, _TANH_DENOMINATOR)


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
    total = f.lift(coefficients[-1], F32)
    for coefficient in coefficients[-2::-1]:
        total = f.fma(total, x, coefficient)
    return total
