"""Multiplying integers by real constants, with the roundings of TFLite's reference kernels.

A constant is a fraction of 31 bits times a power of two. The product with the fraction is rounded
with ties upwards, and then the division by the power of two with ties away from zero.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from plait import ops
from plait.ir import I32, I64, Array, Value
from plait.ops import Builder
from plait.ops.elementwise import Shift
from plait.ops.integer import FixedMul
from plait.support.errors import ModelError


@dataclass(frozen=True)
class Multiplier:
    """fraction * 2**(exponent - 31), as one number or as one for each channel."""

    fraction: Array
    exponent: Array

    @classmethod
    def of(cls, real: ArrayLike) -> Multiplier:
        if not np.isfinite(real).all():
            raise ModelError("the ratio of its scales is not finite")
        mantissa, exponent = np.frexp(np.asarray(real, np.float64))
        fraction = nearest(mantissa * 2**31)
        carried = fraction == 2**31
        fraction, exponent = fraction >> carried, exponent.astype(np.int64) + carried
        vanishes = exponent < -31
        if (exponent > 29).any():
            raise ModelError(f"its scales are in an impossible ratio of {np.abs(real).max():g}")
        return cls(np.where(vanishes, 0, fraction), np.where(vanishes, 0, exponent))

    @property
    def short_fraction(self) -> Array:
        """The fraction in 15 bits."""
        return np.asarray(np.minimum((self.fraction + 2**15) >> 16, 2**15 - 1))


def nearest(real: ArrayLike) -> Array:
    """Known numbers as integers, with ties away from zero. Huge ones saturate."""
    cut = np.clip(np.asarray(real, np.float64), -(2.0**40), 2.0**40)
    return np.asarray(np.trunc(cut + np.copysign(np.nextafter(0.5, 0), cut)), np.int64)


def compact(b: Builder, data: ArrayLike, dtype: DTypeLike = I32) -> Value:
    """A constant, of one element if all agree: a kernel then keeps it in a register."""
    array = np.asarray(data).astype(dtype)
    return b.constant(array.flat[0] if array.size and (array == array.flat[0]).all() else array)


def plus(b: Builder, x: Value, amount: ArrayLike) -> Value:
    return x + compact(b, amount, x.dtype) if np.any(amount) else x


def scaled(
    b: Builder, x: Value, by: Multiplier, *, signed: bool = True, huge: bool = False
) -> Value:
    """x times a multiplier, in int32. The options are those of `divided`."""
    left, right = np.maximum(by.exponent, 0), np.maximum(-by.exponent, 0)
    if left.any():
        x = x * compact(b, 1 << left)
    product = b.apply(FixedMul(), x, compact(b, by.fraction))
    return divided(b, product, right, signed=signed, huge=huge)


def scaled_once(b: Builder, x: Value, by: Multiplier, *, signed: bool = True) -> Value:
    """x times a multiplier, rounded only once, with ties away from zero."""
    left, right = np.maximum(by.exponent + 1, 0), np.maximum(-by.exponent, 1)
    size, fraction = b.apply(ops.Abs(), x) if signed else x, compact(b, by.fraction)
    if left.any():
        size = size * compact(b, 1 << left)
    # FixedMul has rounded up if bit 30 of the product is set, which a wrapping product still has.
    carry = shifted_right(b, size * fraction, 30) & 1
    floor = b.apply(FixedMul(), size, fraction) - carry
    y = divided(b, floor, right, signed=False, huge=True)
    return b.where(x < 0, -y, y) if signed else y


def scaled_long(b: Builder, x: Value, by: Multiplier) -> Value:
    """An int64 times a multiplier of 15 bits, as int32, with ties upwards."""
    b.need.that(bool((by.exponent < 15).all()), "the ratio of its scales is too large for int16")
    bits = 15 - by.exponent
    product = x * compact(b, by.short_fraction, I64)
    return b.cast(shifted_right(b, plus(b, product, 1 << bits - 1), bits), I32)


def divided(
    b: Builder, x: Value, bits: ArrayLike, *, signed: bool = True, huge: bool = False
) -> Value:
    """x / 2**bits, with ties away from zero.

    Unless `signed`, negative ties go upwards, which is shorter and serves where those are cut off.
    Unless `huge`, x is at most 2**30 in size, so that adding a half cannot overflow.
    """
    bits = np.asarray(bits, np.int64)
    if not bits.any():
        return x
    rounds = bits > 0
    y = x if huge else plus(b, x, (1 << bits) >> 1)
    if signed:
        sign = shifted_right(b, x, 31)
        y = y + (sign if rounds.all() else sign & compact(b, -1 * rounds))
    if huge:
        return shifted_right(b, plus(b, shifted_right(b, y, bits - rounds), rounds), rounds)
    return shifted_right(b, y, bits)


def shifted_right(b: Builder, x: Value, bits: ArrayLike) -> Value:
    return b.apply(Shift(left=False), x, compact(b, bits, x.dtype))


def rounded(b: Builder, x: Value, low: int, high: int) -> Value:
    """Floats as int32 within a range, with ties away from zero. NaN gives the lowest."""
    x = b.minimum(b.where(low < x, x, low), high)
    # A whole half would carry the largest float below one half up to one.
    return truncated(b, x, float(np.nextafter(x.dtype.type(0.5), 0)), signed=low < 0)


def truncated(b: Builder, x: Value, half: float = 0.5, *, signed: bool = True) -> Value:
    """Floats moved away from zero by `half`, and then cut to int32."""
    if not signed:
        return b.cast(x + half, I32)
    return b.cast(x + b.where(x < 0, -half, b.constant(half, x.dtype)), I32)
