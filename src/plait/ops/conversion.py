"""Changes of element type, besides `Cast`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait.ir import BOOL, Array, DType, Needs, TensorType, Value, elements
from plait.ops.builder import Builder
from plait.ops.elementwise import Elementwise


@dataclass(frozen=True)
class BitCast(Elementwise):
    """The same bits as another type. Any that are not all zero make a true boolean."""

    dtype: DType
    reads_bits = True

    def dtype_of(self, need: Needs, *inputs: TensorType) -> DType:
        source = inputs[0].dtype
        same = elements.bit_width(source) == elements.bit_width(self.dtype)
        need.that(same, f"{source} and {self.dtype} differ in their number of bits")
        return self.dtype

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].view(np.uint8 if self.dtype == BOOL else self.dtype)


@dataclass(frozen=True)
class Widen(Elementwise):
    """The exact cast from a narrow type to the one that it is computed in.

    It names its source, because a backend may hold all narrow types alike, as bits.
    """

    source: DType

    def dtype_of(self, need: Needs, *inputs: TensorType) -> DType:
        need.that(inputs[0].dtype == self.source, f"expected {self.source}, found {inputs[0]}")
        return elements.wide(self.source)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]


def widened(b: Builder, x: Value) -> Value:
    return b.apply(Widen(x.dtype), x) if elements.is_narrow(x.dtype) else x


def widened_float(b: Builder, x: Value) -> Value:
    b.need.kind("f", x.type)
    return widened(b, x)


def saturated(b: Builder, x: Value, dtype: DType) -> Value:
    """Cast a float, after cutting it to the finite range of `dtype`."""
    form = elements.float_format(dtype)
    low, high = (-form.largest, form.largest) if form else elements.integer_range(dtype)
    return b.cast(b.minimum(b.maximum(widened(b, x), low), high), dtype)
