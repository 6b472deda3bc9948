"""Casts. A narrow type is held as the unsigned integer of its bits, and converted by arithmetic.

One routine each way serves every float format, on every target. Only float16 is also widened by
an instruction, where there is one.
"""

from __future__ import annotations

import math

import numpy as np

from plait.backends.cpu.dsl import Expr, Function, packed
from plait.ir import BOOL, F32, F64, I32, I64, DType, elements
from plait.ir.elements import FloatFormat

_ROUNDER = 1.5 * 2**23


def held_as(dtype: DType) -> DType:
    return elements.bits(dtype) if elements.is_narrow(dtype) else dtype


def bit_cast(f: Function, x: Expr, dtype: DType) -> Expr:
    if BOOL in (x.dtype, dtype):
        return x.astype(elements.bits(x.dtype)).astype(held_as(dtype))
    return x.reinterpret(held_as(dtype))


def cast(f: Function, x: Expr, dtype: DType) -> Expr:
    """From a type that is not narrow."""
    if not elements.is_narrow(dtype):
        return x.astype(dtype)
    if form := elements.float_format(dtype):
        # Rounding on the way would round twice.
        exact = F32 if np.can_cast(x.dtype, F32) else F64
        return _encode(f, x.astype(exact), form).astype(held_as(dtype))
    if x.dtype.kind == "f":
        x = f.select(abs(x) < 2**31, x, 0)
    return (x.astype(I32) & (1 << elements.bit_width(dtype)) - 1).astype(held_as(dtype))


def quantise(f: Function, x: Expr, scale: Expr, zero: Expr, **_: object) -> Expr:
    """From float32 to integers of up to 16 bits. Adding `_ROUNDER` leaves one in the low bits."""
    lowest, highest = elements.integer_range(zero.dtype)
    offset = zero.astype(F32)
    low, high, y = lowest - offset, highest - offset, x / scale
    y = f.select(y > low, y, low)
    y = f.select(y < high, y, high)
    return ((y + _ROUNDER).reinterpret(I32) + zero.astype(I32)).astype(zero.dtype)


def nearest_integer(x: Expr) -> Expr:
    """As an int32, for a float32 of less than 2**22."""
    return (x + _ROUNDER).reinterpret(I32) - x.f.lift(_ROUNDER, F32).reinterpret(I32)


def widen(f: Function, x: Expr, source: DType) -> Expr:
    if source == np.float16 and f.target.converts_float16:
        return packed.from_float16(x)
    if form := elements.float_format(source):
        return _decode(f, x.astype(I32), form)
    if elements.is_power_of_two(source):
        power = (x.astype(I32) << 23).reinterpret(F32)
        return f.select(x == 0, 2.0**-127, f.select(x == 255, math.nan, power))
    spare = 8 - elements.bit_width(source)
    return (x.astype(elements.wide(source)) << spare) >> spare


def _decode(f: Function, code: Expr, form: FloatFormat) -> Expr:
    to_top, places = 32 - form.sign_bit.bit_length(), form.mantissa_bits
    if form.exponent_bits == 8:  # The upper part of a float32.
        return (code << to_top).reinterpret(F32)
    field = code & form.sign_bit - 1
    normal = ((field << 23 - places) + (127 - form.bias << 23)).reinterpret(F32)
    subnormal = field.astype(F32) * 2.0 ** (1 - form.bias - places)
    size = f.select(field < 1 << places, subnormal, normal)
    if form.reserved == "negative zero":
        size = f.select(code == form.sign_bit, math.nan, size)
    elif form.reserved != "none":
        size = f.select(field > form.largest_code, math.nan, size)
    if form.reserved == "ieee":
        size = f.select(field == form.largest_code + 1, math.inf, size)
    return (size.reinterpret(I32) | (code & form.sign_bit) << to_top).reinterpret(F32)


def _encode(f: Function, x: Expr, form: FloatFormat) -> Expr:
    """To the nearest, with ties to even."""
    source, word = elements.float_format(x.dtype), I32 if x.dtype == F32 else I64
    assert source
    size, dropped = abs(x), source.mantissa_bits - form.mantissa_bits
    field = size.reinterpret(word)
    rounded = (field + ((field >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped
    normal = rounded - (source.bias - form.bias << form.mantissa_bits)
    # The last place of this number is worth one subnormal step, so adding it does the rounding.
    rounder = f.lift(2.0 ** (1 - form.bias + dropped), x.dtype)
    subnormal = (size + rounder).reinterpret(word) - rounder.reinterpret(word)
    code = f.select(size < 2.0 ** (1 - form.bias), subnormal, normal)

    # After the largest number comes infinity or NaN, if the format has either.
    code = f.minimum(code, form.largest_code + (form.reserved != "none"))
    sign = (x.reinterpret(word) >> 8 * word.itemsize - 1) & form.sign_bit
    if form.reserved == "negative zero":
        return f.select(x.is_nan(), form.sign_bit, f.select(code == 0, 0, code | sign))
    if form.reserved == "none":
        return f.select(x.is_nan(), sign ^ form.sign_bit, code | sign)  # A zero, as in ml_dtypes.
    return f.select(x.is_nan(), form.sign_bit - 1, code) | sign
