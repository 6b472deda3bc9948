"""The Reduce operators. Each is a function of its input and its axes, under shared attributes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from plait import ops
from plait.frontends.onnx.operators.registry import Ints, axes_of, lowers
from plait.ir import BOOL, F64, Value, elements
from plait.ops import Builder
from plait.ops.composites import log_sum_exp
from plait.ops.conversion import widened
from plait.ops.reduce import ReduceProd

Axes: TypeAlias = tuple[int, ...]


def _over(kind: type[ops.Reduce], b: Builder, x: Value, axes: Axes) -> Value:
    # ONNX also defines the extremes of booleans.
    x = b.cast(x, elements.bits(BOOL)) if x.dtype == BOOL else x
    return b.apply(kind(axes), x) if axes else x


_sum = partial(_over, ops.ReduceSum)


def _as_float(b: Builder, x: Value) -> Value:
    return x if x.dtype.kind == "f" else b.cast(x, F64)


def _mean(b: Builder, x: Value, axes: Axes) -> Value:
    return _over(ops.ReduceMean, b, _as_float(b, x), axes) if axes else x


def _l1(b: Builder, x: Value, axes: Axes) -> Value:
    return _sum(b, b.apply(ops.Abs(), x), axes)


def _sum_of_squares(b: Builder, x: Value, axes: Axes) -> Value:
    return _sum(b, x * x, axes)


def _l2(b: Builder, x: Value, axes: Axes) -> Value:
    return b.sqrt(_sum_of_squares(b, _as_float(b, x), axes))


def _log_sum(b: Builder, x: Value, axes: Axes) -> Value:
    return b.apply(ops.Log(), _sum(b, _as_float(b, x), axes))


def _log_sum_exp(b: Builder, x: Value, axes: Axes) -> Value:
    if not axes:
        return x
    x = _as_float(b, x)
    peak = b.apply(ops.ReduceMax(axes), x)
    is_finite = b.apply(ops.Abs(), peak) < math.inf
    return b.where(is_finite, peak + log_sum_exp(b, x - peak, axes), peak)


def _reduction(
    function: Callable[[Builder, Value, Axes], Value],
    b: Builder,
    x: Value,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    chosen = tuple(sorted(axes_of(b, axes or (), x.rank)))
    if not chosen and not noop_with_empty_axes:
        chosen = tuple(range(x.rank))
    y = b.cast(function(b, widened(b, x), chosen), x.dtype)
    return y if keepdims else b.squeeze(y, *chosen)


_FUNCTIONS: dict[str, Callable[[Builder, Value, Axes], Value]] = {
    "ReduceSum": _sum,
    "ReduceProd": partial(_over, ReduceProd),
    "ReduceMax": partial(_over, ops.ReduceMax),
    "ReduceMin": partial(_over, ops.ReduceMin),
    "ReduceMean": _mean,
    "ReduceL1": _l1,
    "ReduceL2": _l2,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}
for _name, _function in _FUNCTIONS.items():
    lowers(_name)(partial(_reduction, _function))
