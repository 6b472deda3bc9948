"""Ops that find positions: of the greatest elements, of those in order, or of those that hold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait.ir import I64, Array, Dim, Needs, TensorType, Value, dims
from plait.ops.builder import Builder
from plait.ops.composites import Composite
from plait.ops.elementwise import Equal, IsNaN
from plait.ops.generators import Iota
from plait.ops.primitive import Primitive
from plait.ops.reduce import ReduceMax, ReduceMin, ReduceSum


def _positions_along(need: Needs, x: TensorType, axis: int, count: Dim) -> TensorType:
    need.kind("iuf", x)
    need.axis(axis, x.rank)
    need.at_most(0, count, "expected a count of at least {}, found {}")
    need.at_most(count, x.shape[axis], "cannot choose {} of {} elements")
    return TensorType(I64, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


@dataclass(frozen=True)
class ArgExtreme(Composite):
    """The first or `last` position of the greatest or least element. A NaN counts as both."""

    axis: int
    greatest: bool
    last: bool = False

    def infer(self, need: Needs, *inputs: TensorType) -> TensorType:
        return _positions_along(need, inputs[0], self.axis, 1)

    def decompose(self, b: Builder, x: Value) -> Value:
        axes, length = (self.axis,), x.shape[self.axis]
        found = b.apply(Equal(), x, b.apply((ReduceMax if self.greatest else ReduceMin)(axes), x))
        if x.dtype.kind not in "iu":
            found = found | b.apply(IsNaN(), x)
        places = b.reshape(b.apply(Iota(length)), (length, *[1] * (x.rank - self.axis - 1)))
        if self.last:
            return b.apply(ReduceMax(axes), b.where(found, places, 0))
        return b.apply(ReduceMin(axes), b.where(found, places, b.extents(length)))


@dataclass(frozen=True)
class ArgSort(Primitive):
    """The positions of the first `count` elements in order.

    Equal elements keep their order, in either direction. NaN is greater than any number.
    """

    axis: int
    count: Dim
    descending: bool = False

    def infer(self, need: Needs, x: TensorType) -> TensorType:
        return _positions_along(need, x, self.axis, self.count)

    def evaluate(self, x: Array) -> Array:
        if self.descending:
            from_the_end = np.flip(x, self.axis).argsort(self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(from_the_end, self.axis)
        else:
            order = x.argsort(self.axis, kind="stable")
        (count,) = dims.known([self.count])
        return np.asarray(order.take(np.arange(count), self.axis))


@dataclass(frozen=True)
class NonZero(Primitive):
    """Where a vector of booleans is true. Whoever builds it has counted, as `nonzero` does."""

    count: Dim

    def infer(self, need: Needs, x: TensorType) -> TensorType:
        need.kind("b", x)
        need.that(x.rank == 1, f"expected a vector, found {x}")
        return TensorType(I64, (self.count,))

    def evaluate(self, x: Array) -> Array:
        return np.flatnonzero(x)


def nonzero(b: Builder, mask: Value) -> Value:
    """The positions at which `mask` holds, counted in row-major order."""
    mask = b.reshape(mask, (mask.type.size,))
    (count,) = b.read_sizes(b.apply(ReduceSum((0,)), b.cast(mask, I64)), signed=False)
    return b.apply(NonZero(count), mask)
