"""How a tensor's integers stand for real numbers, checked, and the ways into and out of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsFloat, TypeAlias

import numpy as np

from plait import ops
from plait.frontends.tflite.contents import Quantisation, Tensor
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.fused import clamped
from plait.frontends.tflite.quantised.fixed_point import (
    Multiplier,
    compact,
    nearest,
    plus,
    rounded,
    scaled,
)
from plait.ir import F32, I32, Array, DType, Value
from plait.ops import Builder
from plait.support.errors import ModelError, UnsupportedError

INT8_TYPES = ("int8", "uint8")
ACTIVATIONS = (*INT8_TYPES, "int16")
WEIGHTS = (*INT8_TYPES, "int4", "int2")

Range: TypeAlias = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)


@dataclass(frozen=True)
class Coding:
    """Of a tensor with one scale and one zero point.

    The scale is a float32, since the kernels work out some ratios in that type.
    """

    dtype: DType
    scale: np.float32
    zero: int

    @classmethod
    def of(cls, tensor: Tensor, elements: Sequence[str] = ACTIVATIONS) -> Coding:
        given = checked(tensor, elements)
        if given.is_per_channel:
            raise UnsupportedError(f"{tensor.name!r} must have one scale, not one for each channel")
        return cls(tensor.dtype, given.scales[0], int(given.zero_points[0]))

    @property
    def lowest(self) -> int:
        return int(np.iinfo(self.dtype).min)

    @property
    def highest(self) -> int:
        return int(np.iinfo(self.dtype).max)

    @property
    def exponent(self) -> int | None:
        """That of a scale which the kernels take for a power of two."""
        exact = math.log2(self.scale)
        return round(exact) if abs(exact - round(exact)) < 1e-3 else None

    @property
    def all_steps(self) -> Array:
        """Every integer of the type, from the lowest up, less the zero point."""
        return np.arange(self.lowest, self.highest + 1) - self.zero

    def multiplier_to(self, result: Coding, factor: SupportsFloat = 1) -> Multiplier:
        return Multiplier.of(float(self.scale) * float(factor) / float(result.scale))

    def nearest(self, real: Array) -> Array:
        """The integers for known numbers."""
        return self.saturated(nearest(real.astype(F32) / self.scale))

    def saturated(self, steps: Array) -> Array:
        return np.asarray(np.clip(steps + self.zero, self.lowest, self.highest), self.dtype)

    def limits(self, within: Range) -> tuple[int, int]:
        low, high = self.nearest(np.array(within))
        return int(low), int(high)

    def goes_negative(self, within: Range) -> bool:
        return self.limits(within)[0] < self.zero

    def zero_point(self, b: Builder) -> Value:
        return b.constant(self.zero, self.dtype)

    def steps(self, b: Builder, x: Value) -> Value:
        """Stored integers less the zero point, in int32."""
        return plus(b, b.cast(x, I32), -self.zero)

    def real(self, b: Builder, x: Value) -> Value:
        return b.cast(self.steps(b, x), F32) * float(self.scale)

    def stored(self, b: Builder, steps: Value, within: Range = UNBOUNDED) -> Value:
        """The reverse of `steps`. It saturates."""
        return b.cast(clamped(b, plus(b, steps, self.zero), *self.limits(within)), self.dtype)

    def rescaled(
        self, b: Builder, x: Value, by: Multiplier, within: Range = UNBOUNDED, *, huge: bool = False
    ) -> Value:
        """Store int32 elements, which the multiplier turns into steps."""
        steps = scaled(b, x, by, signed=self.goes_negative(within), huge=huge)
        return self.stored(b, steps, within)

    def rounded(self, b: Builder, steps: Value, within: Range = UNBOUNDED) -> Value:
        """Store steps that are floats."""
        low, high = self.limits(within)
        whole = rounded(b, steps, low - self.zero, high - self.zero)
        return b.cast(plus(b, whole, self.zero), self.dtype)


@dataclass(frozen=True)
class Weights:
    """Of a tensor that may have a scale and a zero point for each position along one axis."""

    dtype: DType
    scales: Array
    zeros: Array

    @classmethod
    def of(cls, tensor: Tensor, axis: int, elements: Sequence[str] = WEIGHTS) -> Weights:
        given = checked(tensor, elements)
        if given.is_per_channel:
            if given.axis != axis:
                raise ModelError(f"{tensor.name!r} has scales on axis {given.axis}, not on {axis}")
            if axis in tensor.dynamic_axes:
                raise UnsupportedError(f"{tensor.name!r} has scales on an axis of no fixed size")
        return cls(tensor.dtype, given.scales, given.zero_points)

    def zero_points(self, b: Builder, trailing: int) -> Value:
        return compact(b, followed_by(self.zeros, trailing), self.dtype)


def checked(tensor: Tensor, elements: Sequence[str]) -> Quantisation:
    """The reader has checked the counts, and that the scales are finite and not all zero."""
    name, given = repr(tensor.name), tensor.quantisation
    if given is None:
        raise ModelError(f"expected the {tensor.element} tensor {name} to have a positive scale")
    if tensor.element not in elements:
        raise UnsupportedError(f"{name} must be {' or '.join(elements)}, not {tensor.element}")
    limits = np.iinfo(tensor.dtype)
    for zero in (given.zero_points.min(), given.zero_points.max()):
        if not limits.min <= zero <= limits.max:
            raise ModelError(f"the zero point of {name}, {zero}, is no {tensor.element}")
    return given


def codings(op: Operation, count: int, elements: Sequence[str] = ACTIVATIONS) -> list[Coding]:
    """Of the first inputs and then of the result, which all have one element type."""
    tensors = [*map(op.tensor, range(count)), op.result()]
    found = [Coding.of(tensor, elements) for tensor in tensors]
    if len({tensor.element for tensor in tensors}) > 1:
        raise ModelError(f"element types differ: {', '.join(t.element for t in tensors)}")
    return found


def followed_by(vector: Array, trailing: int) -> Array:
    """Shaped to broadcast along an axis that has so many after it."""
    return vector.reshape(-1, *[1] * trailing)


def looked_up(b: Builder, table: Array, x: Value, lowest: int) -> Value:
    """A table has an entry for each integer from `lowest` up."""
    return b.apply(ops.Gather(0), b.constant(table), plus(b, b.cast(x, I32), -lowest))
