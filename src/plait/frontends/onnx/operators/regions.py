"""Pooling over regions of interest, on the tables of taps that `sampling` reads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from plait import ops
from plait.frontends.onnx.operators.operands import one_of
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import I64, Dim, Value, dims
from plait.ops import Builder
from plait.ops.conversion import widened_float
from plait.ops.resize import counting
from plait.ops.sampling import (
    Taps,
    channels_first,
    clamped,
    combine_taps,
    floor,
    is_within,
    read_taps,
    taps_around,
)

_MOST_SAMPLES = 4096


def _columns(b: Builder, x: Value, rois: Value, count: int) -> list[Value]:
    """Each column of the regions, as [regions, 1, 1]."""
    b.need.kind("f", x.type, rois.type)
    b.need.that(x.rank == 4, f"expected an input of rank 4, found {x.type}")
    b.need.that(rois.rank == 2, f"expected a matrix of regions, found {rois.type}")
    b.need.equal(count, rois.shape[1], "expected {} numbers for each region, found {}")
    rois = b.reshape(widened_float(b, rois), (rois.shape[0], 1, count))
    return [b.apply(ops.Slice(2, i, 1), rois) for i in range(count)]


def _images(b: Builder, x: Value, numbers: Value, regions: Dim) -> Value:
    """The regions' images. Looking the numbers up refuses those that do not exist."""
    return b.apply(ops.Gather(0), b.apply(ops.Iota(x.shape[0])), b.reshape(numbers, (regions,)))


def _most(b: Builder, counts: Value) -> Dim:
    """The largest count, and at least one. A NaN in one region must not spoil the others."""
    counts = b.where(counts > 0, b.minimum(counts, 2.0**62), 0)
    most = b.maximum(b.apply(ops.ReduceMax(tuple(range(counts.rank))), counts), 0)
    (count,) = b.read_sizes(b.cast(most, I64), signed=False)
    b.need.at_most(count, _MOST_SAMPLES, "a bin needs {} samples along an axis, more than {}")
    return dims.maximum(count, 1)


def _over_bins(b: Builder, axis: int, places: Value, weights: Value) -> Taps:
    """[regions, bins, *taps] along one axis, as [regions, rows, columns, taps]."""
    regions, bins, *taps = places.shape
    shape = (regions, *(bins if i == axis else 1 for i in range(2)), dims.product(taps))
    weights = b.apply(ops.Expand(places.shape), weights)
    return Taps(b.reshape(places, shape), b.reshape(weights, shape))


def _pooled(b: Builder, x: Value, images: Value, axes: Sequence[Taps], mode: str) -> Value:
    rows, shares = combine_taps(b, x, images, axes)
    if mode == "avg":
        return channels_first(b, read_taps(b, x, rows, shares, 3), x)
    y = b.apply(ops.ReduceMax((3, 4)), read_taps(b, x, rows, shares, 5))
    return channels_first(b, b.reshape(y, (*y.shape[:3], y.shape[-1])), x)


@lowers("RoiAlign", since=16)
def roi_align(
    b: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    mode: str = "avg",
    coordinate_transformation_mode: str = "half_pixel",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """With `sampling_ratio=0`, every region costs as much as the largest, up to 4096² a bin."""
    one_of(b, "mode", mode, ("avg", "max"))
    alignments = ("half_pixel", "output_half_pixel")
    one_of(b, "coordinate_transformation_mode", coordinate_transformation_mode, alignments)
    fits = min(output_height, output_width) > 0 and sampling_ratio >= 0
    b.need.that(fits, "the output's size must be positive, and sampling_ratio not negative")
    shift = 0.5 if coordinate_transformation_mode == "half_pixel" else 0
    left, top, right, bottom = (
        column * spatial_scale - shift for column in _columns(b, x, rois, 4)
    )
    axes = []
    for i, (start, end, bins) in enumerate(
        [(top, bottom, output_height), (left, right, output_width)]
    ):
        size, dtype = x.shape[2 + i], start.dtype
        step = (end - start if shift else b.maximum(end - start, 1)) / bins
        count = b.constant(sampling_ratio, dtype) if sampling_ratio else b.apply(ops.Ceil(), step)
        number = counting(b, sampling_ratio or _most(b, count), dtype)
        divisor = b.maximum(count, 1)
        # A region with fewer samples than others repeats its last: a mean gives that no weight.
        within = (b.minimum(number, divisor - 1) + 0.5) * step / divisor
        points = start + b.reshape(counting(b, bins, dtype), (bins, 1)) * step + within
        counted = (number if mode == "avg" else 0) < count
        share = 1 / divisor if mode == "avg" else b.constant(1, dtype)
        share = b.where(counted & is_within(b, points, size, margin=1), share, 0)
        points, share = (b.reshape(each, (*points.shape, 1)) for each in (points, share))
        places, weights = taps_around(b, clamped(b, points, size), "linear")
        axes.append(_over_bins(b, i, places, weights * share))
    return _pooled(b, x, _images(b, x, batch_indices, rois.shape[0]), axes, mode)


# Before opset 16, regions are never shifted by half a pixel.
lowers("RoiAlign")(partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@lowers("MaxRoiPool")
def max_roi_pool(
    b: Builder, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    """Every bin takes as much time and memory as the largest."""
    fits = len(pooled_shape) == 2 and min(pooled_shape) > 0
    b.need.that(fits, f"expected two positive sizes, found {list(pooled_shape)}")

    def rounded(value: Value) -> Value:
        size = floor(b, b.apply(ops.Abs(), value) + 0.5)
        return b.where(value < 0, -size, size)

    images, *corners = _columns(b, x, rois, 5)
    left, top, right, bottom = (rounded(each * spatial_scale) for each in corners)
    axes = []
    for i, (start, last) in enumerate([(top, bottom), (left, right)]):
        bins, dtype = pooled_shape[i], start.dtype
        step = b.maximum(last - start + 1, 1) / bins
        number = b.reshape(counting(b, bins, dtype), (bins, 1))
        edges = floor(b, number * step), b.apply(ops.Ceil(), (number + 1) * step)
        first, end = (clamped(b, edge + start, x.shape[2 + i] + 1) for edge in edges)
        places = first + counting(b, _most(b, end - first), dtype)
        filled = b.cast(first < end, dtype)
        axes.append(_over_bins(b, i, b.minimum(places, end - 1), filled))
    return _pooled(b, x, _images(b, x, b.cast(images, I64), rois.shape[0]), axes, "max")
