"""Operators that make a grid of points, or read images at points which come from data."""

from __future__ import annotations

import math
from typing import Any

from plait import ops
from plait.frontends.common.movement import pieces
from plait.frontends.common.positions import positions
from plait.frontends.onnx.operators.layers import along_channels
from plait.frontends.onnx.operators.operands import one_of, shaped
from plait.frontends.onnx.operators.registry import lowers, passes_on, sizes
from plait.frontends.onnx.operators.windows import convolution, tap_places
from plait.ir import Value, dims
from plait.ops import Builder
from plait.ops.conversion import widened_float
from plait.ops.resize import RADII
from plait.ops.sampling import channels_first, combine_taps, read_taps, sample_grid, zero_padded


@lowers("GridSample")
def grid_sample(
    b: Builder,
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    """Interpolated integers are rounded towards zero."""
    mode = one_of(b, "mode", mode.removeprefix("bi"), RADII)
    one_of(b, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    return sample_grid(b, x, grid, mode, padding_mode, bool(align_corners))


@lowers("AffineGrid")
def affine_grid(b: Builder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    # The function body squeezes a batch of one away, and then fails.
    shape = sizes(b, size)
    b.need.that(len(shape) in (4, 5), f"expected 4 or 5 sizes, found {len(shape)}")
    batch, _, *space = shape
    rank = len(space)
    work = widened_float(b, shaped(b, "theta", theta, batch, rank, rank + 1))
    *gains, grid = (
        b.reshape(column, (batch, *[1] * rank, rank))
        for column in pieces(b, work, [1] * (rank + 1))
    )
    # The first coordinate runs along the last axis.
    for axis, count, gain in zip(range(rank, 0, -1), space[::-1], gains, strict=True):
        b.need.at_most(0, count, "expected a size of at least {}, found {}")
        count = dims.maximum(count, 0)
        twice = positions(b, count, axis, rank + 2) * 2 + (0 if align_corners else 1)
        steps = b.extents(dims.maximum(count - 1, 1) if align_corners else count)
        points = b.cast(twice, work.dtype) / b.cast(steps, work.dtype) - 1
        grid = grid + points * gain
    return b.cast(grid, theta.dtype)


@lowers("DeformConv")
@passes_on(convolution)
def deform_conv(
    b: Builder,
    x: Value,
    filters: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    offset_group: int = 1,
    **attributes: Any,
) -> Value:
    conv = convolution(b, x, filters, **attributes)
    window, kernel_shape = conv.window, [sweep.size for sweep in conv.window]
    batch, outputs, *space = conv.infer(b.need, x.type, filters.type).shape
    b.need.that(offset_group > 0, f"expected at least one offset group, found {offset_group}")
    rank, taps, pixels = len(window), math.prod(kernel_shape), dims.product(space)
    images, channels = batch * offset_group, x.shape[1] // offset_group
    grouped = b.reshape(x, (images, channels, *x.shape[2:]))
    offsets = b.reshape(widened_float(b, offsets), (images, *kernel_shape, rank, *space))
    axes = []
    for i, places in enumerate(tap_places(b, window, space)):
        moves = b.apply(ops.Slice(rank + 1, i, 1), offsets)
        points = b.cast(places - b.extents(window[i].before), offsets.dtype)
        points = b.reshape(moves, (images, *kernel_shape, *space)) + points
        points = b.reshape(points, (images, taps, pixels, 1))
        axes.append(zero_padded(b, points, x.shape[2 + i], "linear"))
    rows, shares = combine_taps(b, grouped, b.apply(ops.Iota(images)), axes)
    if mask:
        shares = shares * b.reshape(widened_float(b, mask), (images, taps, pixels, *[1] * rank))
    # With each pixel's taps laid out along an axis, the rest is an ordinary convolution.
    columns = channels_first(b, read_taps(b, grouped, rows, shares, 3), x)
    columns = b.reshape(columns, (batch, x.shape[1], taps, pixels))
    filters = b.reshape(filters, (*filters.shape[:2], taps, 1))
    y = b.apply(ops.Conv((ops.Sweep(taps), ops.Sweep(1)), conv.groups), columns, filters)
    y = b.reshape(y, (batch, outputs, *space))
    return y + along_channels(b, bias, y) if bias else y
