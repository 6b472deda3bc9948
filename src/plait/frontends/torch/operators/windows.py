"""Convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from plait import ops
from plait.frontends.common.movement import along_axis
from plait.frontends.common.positions import positions
from plait.frontends.torch.operators.operands import as_result, decline_if, fixed, is_float, working
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import Dim, Value, dims
from plait.ops import Builder, Sweep
from plait.ops.window import ConvTranspose, filters_by_output

Sizes = Sequence[Dim] | int


def _per_axis(given: Sizes, rank: int) -> tuple[int, ...]:
    """One number stands for all axes."""
    sizes = fixed([given] if isinstance(given, int) else given, "its window")
    return sizes * rank if len(sizes) == 1 else sizes


def _window(rank: int, size: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes) -> list[Sweep]:
    columns = (_per_axis(each, rank) for each in (size, stride or size, dilation, pad, pad))
    return list(map(Sweep, *columns))


@lowers("convolution.default")
def convolution(
    c: AtenCall,
    x: Value,
    filters: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Dim,
) -> Value:
    decline_if(not is_float(x), "it convolves integers")
    b, rank, (groups,) = c.b, x.rank - 2, fixed([groups], "its number of groups")
    window = _window(rank, filters.shape[2:], stride, padding, dilation)
    x, filters = working(c, x), working(c, filters)
    if transposed:
        extras = zip(window, _per_axis(output_padding, rank), strict=True)
        longer = tuple(replace(sweep, after=sweep.after - extra) for sweep, extra in extras)
        y = b.apply(ConvTranspose(longer, groups), x, filters_by_output(b, filters, groups))
    else:
        y = b.apply(ops.Conv(tuple(window), groups), x, filters)
    return c.operand(y + along_axis(b, working(c, bias), 1, y.rank) if bias else y)


def _batched(c: AtenCall, x: Value, rank: int) -> Value:
    return c.b.reshape(working(c, x), (1,) * (rank + 2 - x.rank) + x.shape)


def _overhang(sweep: Sweep, ceil_mode: bool) -> Dim:
    """The padding that `ceil_mode` adds. No window may start in the padding."""
    return dims.minimum(sweep.stride - 1, sweep.span - 1 - sweep.after) if ceil_mode else 0


def max_pool(
    rank: int,
    c: AtenCall,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> list[Value | None]:
    declared = _window(rank, kernel_size, stride, padding, dilation)
    window = tuple(replace(s, after=s.after + _overhang(s, ceil_mode)) for s in declared)
    return [as_result(c, c.b.apply(ops.MaxPool(window), _batched(c, x, rank))), None]


def average_pool(
    rank: int,
    c: AtenCall,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    decline_if(not is_float(x), "it averages integers")
    b, x = c.b, _batched(c, x, rank)
    declared = _window(rank, kernel_size, stride, padding, 1)
    window = [replace(s, after=s.after + _overhang(s, ceil_mode)) for s in declared]
    # Padding that counts becomes data. The overhang counts only if the divisor is given.
    if divisor_override or count_include_pad:
        counted = window if divisor_override else declared
        pad = ops.Pad((0, 0, *(s.before for s in counted)), (0, 0, *(s.after for s in counted)))
        x = b.apply(pad, x, b.constant(0, x.dtype)) if any(pad.before + pad.after) else x
        pairs = zip(window, counted, strict=True)
        window = [replace(s, before=0, after=s.after - done.after) for s, done in pairs]
    y = b.apply(ops.AveragePool(tuple(window)), x)
    if divisor_override:
        y = y * (math.prod(sweep.size for sweep in window) / divisor_override)
    return as_result(c, y)


def _bins(b: Builder, x: Value, axis: int, count: Dim) -> tuple[Value, Value]:
    """The elements of each bin along a new axis after `axis`, and which of them belong to it.

    A short bin repeats its last element.
    """
    size, bins = x.shape[axis], positions(b, count, 0, 2)
    starts = bins * b.extents(size) / b.extents(count)
    lasts = ((bins + 1) * b.extents(size) - 1) / b.extents(count)
    places = starts + positions(b, dims.ceil_div(size, count) + 1)
    belongs = places <= lasts
    belongs = b.reshape(belongs, (*belongs.shape, *[1] * (x.rank - axis - 1)))
    return b.apply(ops.Gather(axis), x, b.minimum(places, lasts)), belongs


def _adaptive(c: AtenCall, x: Value, counts: Sequence[Dim], *, average: bool) -> Value:
    decline_if(not is_float(x), "it pools integers")
    b, x = c.b, _batched(c, x, len(counts))
    counts = fixed(counts, "its result's size")
    decline_if(0 in counts, "its result is empty")
    reduction = ops.ReduceMean if average else ops.ReduceMax
    if set(counts) == {1}:
        return as_result(c, b.apply(reduction(tuple(range(2, x.rank))), x))
    pairs = list(zip(x.shape[2:], counts, strict=True))
    if all(isinstance(size, int) and size % count == 0 for size, count in pairs):
        window = tuple(Sweep(n, n) for n in dims.known(size // count for size, count in pairs))
        return as_result(c, b.apply((ops.AveragePool if average else ops.MaxPool)(window), x))
    for axis, count in enumerate(counts, start=2):
        taps, belongs = _bins(b, x, axis, count)
        if average:
            total = b.apply(ops.ReduceSum((axis + 1,)), b.where(belongs, taps, 0))
            y = total / b.apply(ops.ReduceSum((1,)), b.cast(belongs, x.dtype))
        else:
            y = b.apply(ops.ReduceMax((axis + 1,)), taps)
        x = b.reshape(y, y.shape[: axis + 1] + y.shape[axis + 2 :])
    return as_result(c, x)


# The public ones stay whole, since PyTorch restrides a global pool's result if channels lie last.
@lowers(*(f"adaptive_avg_pool{rank}d.default" for rank in (1, 2, 3)))
@lowers("_adaptive_avg_pool2d.default", "_adaptive_avg_pool3d.default")
def adaptive_average_pool(c: AtenCall, x: Value, output_size: Sequence[Dim]) -> Value:
    return _adaptive(c, x, output_size, average=True)


@lowers("adaptive_max_pool2d.default", "adaptive_max_pool3d.default")
def adaptive_max_pool(c: AtenCall, x: Value, output_size: Sequence[Dim]) -> list[Value | None]:
    return [_adaptive(c, x, output_size, average=False), None]


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices.default")(partial(max_pool, _rank))
    lowers(f"avg_pool{_rank}d.default")(partial(average_pool, _rank))
