"""What each element type is.

The types that NumPy lacks are arrays of `ml_dtypes`, with one element in a byte at least. That
package is slow to import, so they are known here by name. `dtype.kind` says nothing true of them:
ask `kind`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from plait.ir.types import F32, DType


@dataclass(frozen=True)
class FloatFormat:
    """A sign bit, then an exponent field and a mantissa field, with subnormals."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    # Which codes are not numbers: the top exponent's, the top code, the code of -0, or none.
    reserved: Literal["ieee", "top", "negative zero", "none"]

    @property
    def sign_bit(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def largest_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa_bits, "top": 1}.get(self.reserved, 0)
        return self.sign_bit - 1 - reserved

    @property
    def largest(self) -> float:
        exponent, mantissa = divmod(self.largest_code, 1 << self.mantissa_bits)
        return math.ldexp(1 + mantissa / (1 << self.mantissa_bits), exponent - self.bias)


_FLOATS = {
    "float64": FloatFormat(11, 52, 1023, "ieee"),
    "float32": FloatFormat(8, 23, 127, "ieee"),
    "float16": FloatFormat(5, 10, 15, "ieee"),
    "bfloat16": FloatFormat(8, 7, 127, "ieee"),
    "float8_e5m2": FloatFormat(5, 2, 15, "ieee"),
    "float8_e5m2fnuz": FloatFormat(5, 2, 16, "negative zero"),
    "float8_e4m3fn": FloatFormat(4, 3, 7, "top"),
    "float8_e4m3fnuz": FloatFormat(4, 3, 8, "negative zero"),
    "float6_e3m2fn": FloatFormat(3, 2, 3, "none"),
    "float6_e2m3fn": FloatFormat(2, 3, 1, "none"),
    "float4_e2m1fn": FloatFormat(2, 1, 1, "none"),
}
_INTEGERS = {"int4": ("i", 4), "uint4": ("u", 4), "int2": ("i", 2), "uint2": ("u", 2)}


def float_format(dtype: DType) -> FloatFormat | None:
    return _FLOATS.get(dtype.type.__name__)


def is_power_of_two(dtype: DType) -> bool:
    """Whether it is the float that is all exponent: 2 ** (code - 127), and NaN for 255."""
    return dtype.type.__name__ == "float8_e8m0fnu"


def kind(dtype: DType) -> str:
    """NumPy's letter for the kind of element, such as "f" for any float."""
    if float_format(dtype) or is_power_of_two(dtype):
        return "f"
    return _INTEGERS.get(dtype.type.__name__, dtype.kind)[0]


def bit_width(dtype: DType) -> int:
    if form := float_format(dtype):
        return form.sign_bit.bit_length()
    return _INTEGERS.get(dtype.type.__name__, ("", 8 * dtype.itemsize))[1]


def integer_range(dtype: DType) -> tuple[int, int]:
    """The lowest and the highest value."""
    count = 1 << bit_width(dtype)
    return (-count // 2, count // 2 - 1) if kind(dtype) == "i" else (0, count - 1)


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and kind(dtype) == "f"


def is_storage_only(dtype: DType) -> bool:
    """Floats of up to 8 bits and integers of fewer are moved and cast, but have no arithmetic."""
    return dtype.itemsize == 1 and (kind(dtype) == "f" or bit_width(dtype) < 8)


def is_narrow(dtype: DType) -> bool:
    """Whether a CPU must widen it in order to compute."""
    return is_half(dtype) or is_storage_only(dtype)


def is_native(dtype: DType) -> bool:
    """Booleans, integers of whole bytes, float32 and float64."""
    return kind(dtype) in "biuf" and not is_narrow(dtype)


def wide(dtype: DType) -> DType:
    """The type to compute in, which holds every value of `dtype`."""
    if not is_narrow(dtype):
        return dtype
    return F32 if kind(dtype) == "f" else np.dtype(f"{kind(dtype)}1")


def bits(dtype: DType) -> DType:
    """The unsigned integer that takes as much memory."""
    return np.dtype(f"u{dtype.itemsize}")
