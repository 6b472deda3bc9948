"""Reading images at points which come from data.

Taps are worked out with ordinary element-wise ops. Then one `Resample` reads them from the images,
seen as a single table with a row of channels for each pixel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait.ir import F64, I64, Dim, Value, dims
from plait.ops.builder import Builder
from plait.ops.conversion import widened_float
from plait.ops.elementwise import Equal, Floor
from plait.ops.generators import Iota
from plait.ops.movement import Expand, Slice
from plait.ops.resize import RADII, Resample, as_real, filter_weights, neighbours, working_type


class Taps(NamedTuple):
    """Whole-numbered places along one axis, and their weights: [*points, taps]."""

    places: Value
    weights: Value


def floor(b: Builder, x: Value) -> Value:
    return b.apply(Floor(), x)


def clamped(b: Builder, x: Value, size: Dim, margin: int = 0) -> Value:
    return b.maximum(b.minimum(x, as_real(b, size - 1 + margin, x.dtype)), -margin)


def is_within(b: Builder, x: Value, size: Dim, margin: int = 0) -> Value:
    return b.apply(Equal(), clamped(b, x, size, margin), x)


def taps_around(b: Builder, points: Value, mode: str) -> Taps:
    """`points` have a last axis of size one."""
    if mode != "nearest":
        places = neighbours(b, points, RADII[mode])
        return Taps(places, filter_weights(b, places - points, mode))
    up = floor(b, points + 0.5)
    tie, even = b.elementwise(Equal(), up - points, 0.5), floor(b, up * 0.5)
    ones = b.apply(Expand(points.shape), b.constant(1, points.dtype))
    return Taps(b.where(tie, even * 2, up), ones)


def zero_padded(b: Builder, points: Value, size: Dim, mode: str) -> Taps:
    places, weights = taps_around(b, points, mode)
    return Taps(places, b.where(is_within(b, places, size), weights, 0))


def combine_taps(b: Builder, x: Value, images: Value, axes: Sequence[Taps]) -> tuple[Value, Value]:
    """The rows of x's table and their weights, for every combination of the axes' taps."""
    rows = b.reshape(images, images.shape + (1,) * (axes[0].places.rank - 1 + len(axes) - 1))
    shares = b.constant(1, axes[0].weights.dtype)
    for i, (size, (places, weights)) in enumerate(zip(x.shape[2:], axes, strict=True)):
        *points, taps = places.shape
        shape = (*points, *(taps if j == i else 1 for j in range(len(axes))))
        index = clamped(b, b.cast(places, I64), size)
        rows = rows * b.extents(size) + b.reshape(index, shape)
        shares = shares * b.reshape(weights, shape)
    return rows, shares


def read_taps(b: Builder, x: Value, rows: Value, shares: Value, point_rank: int) -> Value:
    """[*points, channels], summed over the axes of `rows` past the first `point_rank`."""
    pixels, channels = x.shape[0] * dims.product(x.shape[2:]), x.shape[1]
    table = b.reshape(b.transpose(x, (0, *range(2, x.rank), 1)), (pixels, channels))
    points, taps = rows.shape[:point_rank], rows.shape[point_rank:]
    tables = (b.reshape(t, map(dims.product, (points, taps))) for t in (rows, shares))
    y = b.apply(Resample((0,)), b.cast(table, shares.dtype), *tables)
    return b.reshape(y, (*points, channels))


def channels_first(b: Builder, y: Value, like: Value) -> Value:
    return b.cast(b.transpose(y, (0, y.rank - 1, *range(1, y.rank - 1))), like.dtype)


def sample_grid(
    b: Builder, x: Value, grid: Value, mode: str, padding_mode: str, align_corners: bool
) -> Value:
    """x at coordinates from -1 to 1. Beyond it lie "zeros", its "border" or its "reflection"."""
    b.need.that(x.rank == grid.rank > 2, f"{grid.type} is not a grid for {x.type}")
    b.need.equal(x.rank - 2, grid.shape[-1], "expected {} coordinates, found {}")
    b.need.equal(x.shape[0], grid.shape[0], "expected {} grids, found {}")
    exact = x.dtype.kind in "iu" and x.dtype.itemsize > 2
    grid, axes = b.cast(widened_float(b, grid), F64 if exact else working_type(x.dtype)), []
    for i, size in enumerate(x.shape[2:]):
        # A grid lists its coordinates from the last axis to the first.
        unit = b.apply(Slice(grid.rank - 1, x.rank - 3 - i, 1), grid) + 1
        length = size - 1 if align_corners else size
        points = unit * as_real(b, length, grid.dtype) * 0.5
        points = points if align_corners else points - 0.5
        if padding_mode == "zeros":
            axes.append(zero_padded(b, points, size, mode))
        elif padding_mode == "border":
            axes.append(taps_around(b, clamped(b, points, size, margin=2), mode))
        else:
            # Farther out, a point's neighbours would round to one place, and count twice.
            farthest = 2.0 ** np.finfo(grid.dtype).nmant
            points = b.maximum(b.minimum(points, farthest), -farthest)
            places, weights = taps_around(b, points, mode)
            period = as_real(b, dims.maximum(2 * length, 1), grid.dtype)
            places = places - floor(b, places / period) * period
            mirrored = period - places - (0 if align_corners else 1)
            axes.append(Taps(b.minimum(places, mirrored), weights))
    rows, shares = combine_taps(b, x, b.apply(Iota(grid.shape[0])), axes)
    return channels_first(b, read_taps(b, x, rows, shares, grid.rank - 1), x)
