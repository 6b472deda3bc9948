"""Linear quantisation. The scale and the zero point broadcast against the data."""

from __future__ import annotations

from dataclasses import dataclass

from plait.ir import F32, I32, DType, Value, elements
from plait.ops.builder import Builder
from plait.ops.composites import Composite
from plait.ops.conversion import saturated, widened
from plait.ops.elementwise import IsNaN, Round


@dataclass(frozen=True)
class Quantise(Composite):
    """x / scale + zero, in the type of `zero`.

    For integers, ties go to even before the zero is added, and NaN gives the lowest.
    """

    precision: DType  # What the quotient is rounded to.
    saturate: bool = True  # Only a float may do otherwise.

    def decompose(self, b: Builder, x: Value, scale: Value, zero: Value) -> Value:
        y = widened(b, b.cast(widened(b, x) / widened(b, scale), self.precision))
        offset = b.cast(widened(b, zero), y.dtype)
        if elements.kind(zero.dtype) != "f":
            y, (lowest, _) = b.apply(Round(), y) + offset, elements.integer_range(zero.dtype)
            return saturated(b, b.where(b.apply(IsNaN(), y), lowest, y), zero.dtype)
        y = y - (0 - offset)  # Adding a zero would lose the sign of -0.
        return saturated(b, y, zero.dtype) if self.saturate else b.cast(y, zero.dtype)


class Dequantise(Composite):
    """(x - zero) * scale, in the type of `scale`."""

    kinds = "biuf"

    def decompose(self, b: Builder, x: Value, scale: Value, zero: Value) -> Value:
        exact = I32 if x.dtype == I32 else F32
        steps = b.cast(widened(b, x), exact) - b.cast(widened(b, zero), exact)
        factor = widened(b, scale)
        return b.cast(b.cast(steps, factor.dtype) * factor, scale.dtype)
