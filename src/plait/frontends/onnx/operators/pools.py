"""Pooling and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from plait import ops
from plait.frontends.onnx.operators.channel_norms import lp_norm
from plait.frontends.onnx.operators.registry import lowers, passes_on, sizes
from plait.frontends.onnx.operators.windows import flat_places, window_of
from plait.ir import F32, I32, I64, Value, dims
from plait.ops import Builder, Sweep
from plait.ops.indexing import GatherElements, ScatterElements
from plait.ops.selection import ArgExtreme

_MOST_UNROLLED = 256


def rounded_up(window: tuple[Sweep, ...]) -> tuple[Sweep, ...]:
    """`ceil_mode` as more padding. The last position must still start before the padding does."""
    return tuple(replace(s, after=dims.minimum(s.after + s.stride - 1, s.span - 1)) for s in window)


@passes_on(window_of)
def _pool_window(
    b: Builder, x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **attributes: Any
) -> tuple[Sweep, ...]:
    window = window_of(b, x, kernel_shape, **attributes)
    return rounded_up(window) if ceil_mode else window


@lowers("MaxPool")
@passes_on(_pool_window)
def max_pool(
    b: Builder, x: Value, *, storage_order: int = 0, output_count: int, **attributes: Any
) -> list[Value]:
    """Indices point at the first of equal maxima. As in ONNX Runtime, `ceil_mode` applies under
    `auto_pad="VALID"` too, in every pool.
    """
    window = _pool_window(b, x, **attributes)
    work = b.cast(x, F32) if x.dtype.kind in "iu" and x.dtype.itemsize == 1 else x
    y = b.cast(b.apply(ops.MaxPool(window), work), x.dtype)
    return [y] if output_count == 1 else [y, _indices(b, x, y, window, bool(storage_order))]


def _indices(b: Builder, x: Value, y: Value, window: Sequence[Sweep], by_column: bool) -> Value:
    order = (0, 1, *range(2, x.rank)[:: -1 if by_column else 1])
    numbers = b.reshape(b.apply(ops.Iota(x.type.size)), (x.shape[axis] for axis in order))
    numbers, x = _padded(b, b.transpose(numbers, order), window, -1), _padded(b, x, window, 0)
    if math.prod(sweep.size for sweep in window) > _MOST_UNROLLED:
        return _gathered_indices(b, x, numbers, y, window)
    found = b.constant(-1, I64)
    for tap in reversed(list(np.ndindex(*(sweep.size for sweep in window)))):
        seen, number = x, numbers
        for axis, (i, sweep) in enumerate(zip(tap, window, strict=True), start=2):
            pick = ops.Slice(axis, i * sweep.dilation, y.shape[axis], sweep.stride)
            seen, number = b.apply(pick, seen), b.apply(pick, number)
        found = b.where(_wins(b, seen, number, y), number, found)
    return found


def _gathered_indices(
    b: Builder, x: Value, numbers: Value, y: Value, window: Sequence[Sweep]
) -> Value:
    """With all the taps of each window along one axis. `x` and `numbers` are padded."""
    taps, pixels = math.prod(sweep.size for sweep in window), dims.product(y.shape[2:])
    places = b.reshape(flat_places(b, window, y.shape[2:], x.shape[2:]), (taps, pixels))
    planes = (*x.shape[:2], dims.product(x.shape[2:]))
    seen, number = (b.apply(ops.Gather(2), b.reshape(v, planes), places) for v in (x, numbers))
    wins = _wins(b, seen, number, b.reshape(y, (*y.shape[:2], 1, pixels)))
    first = b.apply(ArgExtreme(2, greatest=True), b.cast(wins, I32))
    return b.reshape(b.apply(GatherElements(2), number, first), y.shape)


def _wins(b: Builder, seen: Value, number: Value, greatest: Value) -> Value:
    """Where a tap holds its window's maximum. Those in the padding have the number -1."""
    wins = b.apply(ops.Equal(), seen, greatest)
    if seen.dtype.kind == "f":
        wins = wins | b.apply(ops.IsNaN(), seen)
    return wins & (number > -1)


def _padded(b: Builder, x: Value, window: Sequence[Sweep], fill: int) -> Value:
    pad = ops.Pad((0, 0, *(s.before for s in window)), (0, 0, *(s.after for s in window)))
    return b.apply(pad, x, b.constant(fill, x.dtype))


@lowers("MaxUnpool")
@passes_on(_pool_window)
def max_unpool(
    b: Builder, x: Value, indices: Value, output_shape: Value | None = None, **attributes: Any
) -> Value:
    window = _pool_window(b, x, **attributes)
    space = (s.reach(n) - s.before - s.after for s, n in zip(window, x.shape[2:], strict=True))
    shape = sizes(b, output_shape) if output_shape else [*x.shape[:2], *space]
    b.need.that(len(shape) == x.rank, f"expected {x.rank} sizes, found {len(shape)}")
    zeros = b.apply(ops.Expand((dims.product(shape),)), b.constant(0, x.dtype))
    flat = (b.reshape(each, (x.type.size,)) for each in (indices, x))
    return b.reshape(b.apply(ScatterElements(axis=0), zeros, *flat), shape)


@lowers("AveragePool")
@passes_on(_pool_window)
def average_pool(
    b: Builder, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Value:
    declared = _pool_window(b, x, **attributes)
    window = rounded_up(declared) if ceil_mode else declared
    if count_include_pad:
        # The declared padding counts as data. What `ceil_mode` adds to it does not.
        counted = [dims.minimum(d.after, w.after) for d, w in zip(declared, window, strict=True)]
        pad = ops.Pad((0, 0, *(sweep.before for sweep in window)), (0, 0, *counted))
        x = b.apply(pad, x, b.constant(0, x.dtype))
        window = tuple(
            replace(sweep, before=0, after=sweep.after - amount)
            for sweep, amount in zip(window, counted, strict=True)
        )
    return b.apply(ops.AveragePool(window), x)


def whole_window_mean(b: Builder, x: Value, window: Sequence[Sweep]) -> Value:
    """An average pool in which all the padding counts, as zeros."""
    mean = ops.AveragePool(tuple(replace(sweep, before=0, after=0) for sweep in window))
    return b.apply(mean, _padded(b, x, window, 0))


@lowers("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return b.apply(ops.ReduceMean(tuple(range(2, x.rank))), x)


@lowers("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return b.apply(ops.ReduceMax(tuple(range(2, x.rank))), x)


@lowers("LpPool")
@passes_on(_pool_window)
def lp_pool(b: Builder, x: Value, *, p: int = 2, **attributes: Any) -> Value:
    window = _pool_window(b, x, **attributes)

    def total(powers: Value) -> Value:
        return whole_window_mean(b, powers, window) * math.prod(sweep.size for sweep in window)

    return b.cast(lp_norm(b, x, p, total), x.dtype)


@lowers("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: int = 2) -> Value:
    total = partial(b.apply, ops.ReduceSum(tuple(range(2, x.rank))))
    return b.cast(lp_norm(b, x, p, total), x.dtype)
