"""Resizing, and the weighted look-up that it shares with the other ops that sample images."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from plait.ir import BOOL, F32, F64, I64, Array, Dim, DType, Needs, Shape, TensorType, Value, dims
from plait.ops.builder import Builder
from plait.ops.composites import Composite
from plait.ops.elementwise import Abs, Ceil, Floor
from plait.ops.generators import Iota
from plait.ops.movement import Slice
from plait.ops.primitive import Primitive
from plait.ops.reduce import ReduceSum

# How far from a point each filter reaches, in elements.
RADII = {"nearest": 0, "linear": 1, "cubic": 2}
ALIGNMENTS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "ceil_if_shrinking")


@dataclass(frozen=True)
class Resample(Primitive):
    """Along each of `axes`, make every new element a weighted sum of some old ones.

    After x come the indices for each axis, and then the weights for each, all [positions, taps].
    Indices are clamped to the axis, and a tap of weight zero takes no part, whatever it holds.
    Without weights there is one tap, which is copied.
    """

    axes: tuple[int, ...]

    def infer(self, need: Needs, x: TensorType, *tables: TensorType) -> TensorType:
        indices, weights = tables[: len(self.axes)], tables[len(self.axes) :]
        need.kind("i", *indices)
        need.kind("f" if weights else "biuf", x, *weights)
        shape = list(x.shape)
        for axis, table in zip(self.axes, indices, strict=True):
            shape[axis] = table.shape[0]
            empty = dims.minimum(shape[axis], 1) * (1 - dims.minimum(x.shape[axis], 1))
            need.zero(empty, "cannot take {} samples from an empty axis", shape[axis])
        return x.with_shape(tuple(shape))

    def evaluate(self, x: Array, *tables: Array) -> Any:
        indices, weights = tables[: len(self.axes)], tables[len(self.axes) :]
        for i, axis in enumerate(self.axes):
            taps = x.take(indices[i], axis, mode="clip")
            if weights:
                weight = weights[i].reshape(weights[i].shape + (1,) * (x.ndim - axis - 1))
                x = np.where(weight == 0, 0, taps * weight).sum(axis + 1, np.float64)
            else:
                x = taps.squeeze(axis + 1)
        return x


@dataclass(frozen=True)
class Resize(Composite):
    """Give `axes` new `sizes`, by interpolation.

    The second input holds each axis's scale, which need not be the exact ratio of its sizes. A
    crop has a third: the starts and then the ends, as fractions. Beyond x, it gives `fill`.
    Coordinates are computed in the type of the scales, and their roundings decide the ties.
    """

    axes: tuple[int, ...]
    sizes: Shape
    filter: str = "nearest"
    alignment: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    antialias: bool = False
    exclude_outside: bool = False
    cubic_slope: float = -0.75
    fill: float = 0.0
    kinds = "biuf"

    def infer(self, need: Needs, *inputs: TensorType) -> TensorType:
        for size in self.sizes:
            need.at_most(0, size, "expected a size of at least {}, found {}")
        return super().infer(need, *inputs)

    def decompose(self, b: Builder, x: Value, scales: Value, *crop: Value) -> Value:
        nearest, count = self.filter == "nearest", len(self.axes)
        y = x if nearest else b.cast(x, working_type(x.dtype))
        indices, weights, outside = [], [], []
        for i, (axis, new) in enumerate(zip(self.axes, self.sizes, strict=True)):
            old, scale = x.shape[axis], b.apply(Slice(0, i, 1), scales)
            ends = [b.apply(Slice(0, j, 1), each) for each in crop for j in (i, count + i)]
            points = self._coordinates(b, old, new, scale, *ends)
            if crop:
                beyond = _beyond(b, points, old)
                outside.append(b.reshape(beyond, (new, *[1] * (x.rank - axis - 1))))
            if nearest:
                indices.append(b.cast(self._rounded(b, points, scale), I64))
            else:
                places, shares = self._taps(b, points, old, new, scale)
                indices.append(b.cast(places, I64))
                weights.append(b.cast(shares, y.dtype))
        # Taps multiply across the axes of one pass, so only short filters share one.
        together = count if nearest else 2 if self.filter == "linear" and not self.antialias else 1
        for stop in range(count, 0, -together):
            part = slice(max(stop - together, 0), stop)
            y = b.apply(Resample(self.axes[part]), y, *indices[part], *weights[part])
        if crop:
            anywhere = reduce(lambda p, q: p | q, outside)
            y = b.where(anywhere, _narrowed(b, b.constant(self.fill, F64), y.dtype), y)
        return _narrowed(b, y, x.dtype)

    def _coordinates(self, b: Builder, old: Dim, new: Dim, scale: Value, *crop: Value) -> Value:
        """Where each new element lies among the old ones, as a column."""

        def real(size: Dim) -> Value:
            return as_real(b, size, scale.dtype)

        place = b.reshape(counting(b, new, scale.dtype), (new, 1))
        steps, several = real(dims.maximum(new - 1, 1)), real(1) < real(new)
        centre = (place + 0.5) / scale
        match self.alignment:
            case "asymmetric":
                return place / scale
            case "align_corners":
                return place * real(old - 1) / steps
            case "tf_half_pixel_for_nn":
                return centre
            case "pytorch_half_pixel":
                return b.where(several, centre - 0.5, 0)
            case "half_pixel_symmetric":
                kept = real(new) / (scale * real(old))
                return real(old) * 0.5 * (1 - kept) + centre - 0.5
            case "tf_crop_and_resize":
                (start, end), last = crop, real(old - 1)
                way = place * (end - start) * last / steps
                middle = (start + end) * 0.5 * last
                return b.where(several, start * last + way, middle)
        return centre - 0.5

    def _rounded(self, b: Builder, points: Value, scale: Value) -> Value:
        down, up = b.apply(Floor(), points), b.apply(Ceil(), points)
        match self.rounding:
            case "round_prefer_floor":
                return b.where(points - down > 0.5, up, down)
            case "round_prefer_ceil":
                return b.where(points - down < 0.5, down, up)
            case "ceil_if_shrinking":
                return b.where(scale < 1, up, down)
        return down if self.rounding == "floor" else up

    def _taps(
        self, b: Builder, points: Value, old: Dim, new: Dim, scale: Value
    ) -> tuple[Value, Value]:
        radius: Dim = RADII[self.filter]
        narrowing: Value | float = 1
        if self.antialias:
            # The new size is rounded, so the scale is no less than (new - 1/2) / old.
            widened = dims.ceil_div(2 * radius * old, dims.maximum(2 * new - 1, 1))
            radius, narrowing = dims.maximum(radius, widened), b.minimum(scale, 1)
        places = neighbours(b, points, radius)
        offsets = (places - points) * narrowing
        shares = filter_weights(b, offsets, self.filter, self.cubic_slope)
        if self.exclude_outside:
            shares = b.where(_beyond(b, places, old), 0, shares)
        if self.antialias or self.exclude_outside:
            total = b.apply(ReduceSum((1,)), shares)
            shares = shares / b.where(b.cast(total, BOOL), total, 1)
        return places, shares


def working_type(dtype: DType) -> DType:
    return F64 if dtype == F64 else F32


def as_real(b: Builder, size: Dim, dtype: DType) -> Value:
    return b.cast(b.extents(size), dtype)


def counting(b: Builder, count: Dim, dtype: DType) -> Value:
    return b.cast(b.apply(Iota(count)), dtype)


def neighbours(b: Builder, points: Value, radius: Dim) -> Value:
    """The 2 * radius whole numbers around each point, along a last axis that had size one."""
    steps = b.apply(Iota(2 * radius)) - b.extents(radius - 1)
    return b.apply(Floor(), points) + b.cast(steps, points.dtype)


def filter_weights(b: Builder, offsets: Value, name: str, slope: float = -0.75) -> Value:
    """A triangle, or Keys's piecewise cubic, which has the given slope at one."""
    t = b.apply(Abs(), offsets)
    if name == "linear":
        return b.maximum(1 - t, 0)
    inner = (t * (slope + 2) - (slope + 3)) * (t * t) + 1
    to_end = b.maximum(2 - t, 0)
    outer = (t - 1) * slope * (to_end * to_end)
    return b.where(t < 1, inner, outer)


def _beyond(b: Builder, points: Value, size: Dim) -> Value:
    return (points < 0) | (as_real(b, size - 1, points.dtype) < points)


def _narrowed(b: Builder, x: Value, dtype: DType) -> Value:
    """Integers are rounded to the nearest, and saturate."""
    if dtype.kind in "iu" and x.dtype != dtype:
        limits = np.iinfo(dtype)
        rounded = b.apply(Floor(), b.cast(x, F64) + 0.5)
        x = b.minimum(b.maximum(rounded, limits.min), np.nextafter(limits.max + 1.0, 0))
    return b.cast(x, dtype)
