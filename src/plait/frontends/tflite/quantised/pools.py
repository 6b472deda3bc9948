"""Pools. They work on stored integers: converters give a result the scale of its input."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from operator import add

from plait import ops
from plait.frontends.common.movement import to_nhwc
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.fused import activation_range
from plait.frontends.tflite.operators.windows import pool_of
from plait.frontends.tflite.quantised.coding import codings
from plait.frontends.tflite.quantised.fixed_point import shifted_right, truncated
from plait.frontends.tflite.registry import quantised
from plait.ir import F32, I32, I64, Value
from plait.ops import Builder, Sweep
from plait.support.errors import UnsupportedError

# Up to here, the errors of a float32 mean of int8 are under a quarter of 1 / count.
_LARGEST_DIRECT_WINDOW = 4500
# A sum of so many bits can be told exactly from its float32 mean.
_SUM_BITS = 20


def _finished(op: Operation, y: Value) -> Value:
    b, result = op.b, codings(op, 1)[1]
    low, high = result.limits(activation_range(op))
    y = b.maximum(y, low) if low > result.lowest else y
    y = b.minimum(y, high) if high < result.highest else y
    return to_nhwc(b, b.cast(y, result.dtype))


@quantised("MAX_POOL_2D")
def max_pool(op: Operation) -> Value:
    b, (x, window) = op.b, pool_of(op)
    x = x if x.dtype.itemsize == 1 else b.cast(x, F32)
    return _finished(op, b.apply(ops.MaxPool(window), x))


@quantised("AVERAGE_POOL_2D")
def average_pool(op: Operation) -> Value:
    """Ties go away from zero."""
    b, (x, window) = op.b, pool_of(op)
    count = math.prod(sweep.size for sweep in window)
    if x.dtype.itemsize == 1 and count <= _LARGEST_DIRECT_WINDOW:
        mean = b.apply(ops.AveragePool(window), b.cast(x, F32))
        # Any other mean is at least 1 / (2 * count) from a tie, so this settles only the ties.
        return _finished(op, truncated(b, mean, 0.5 + 0.25 / count, signed=x.dtype.kind == "i"))
    if count >= 2 ** (_SUM_BITS - 1):
        raise UnsupportedError(f"a window of {count} quantised elements is too large")
    ones = b.apply(ops.Expand((1, 1, *x.shape[2:])), b.constant(1, I32))
    sums = _sums(b, b.cast(x, I32), window, 8 * x.dtype.itemsize)
    counts = _sums(b, ones, window, 1)
    half = shifted_right(b, counts, 1)
    moved = b.where(sums < 0, sums - half, sums + half)
    return _finished(op, moved / counts)


def _sums(b: Builder, x: Value, window: tuple[Sweep, ...], bits: int) -> Value:
    """Exact sums over the windows, of integers of so many bits, from the means of their digits."""
    count = math.prod(sweep.size for sweep in window)
    width = _SUM_BITS - count.bit_length()
    pad = ops.Pad((0, 0, *(s.before for s in window)), (0, 0, *(s.after for s in window)))
    x = b.apply(pad, x, b.constant(0, I32))
    pool = ops.AveragePool(tuple(replace(sweep, before=0, after=0) for sweep in window))

    def of_digit(place: int) -> Value:
        digit = shifted_right(b, x, place)
        if place + width < bits:  # The highest keeps the sign.
            digit = digit & ((1 << width) - 1)
        total = truncated(b, b.apply(pool, b.cast(digit, F32)) * count)
        return b.cast(total, I64) * (1 << place)

    return reduce(add, map(of_digit, range(0, bits, width)))
