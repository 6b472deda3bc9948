"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from plait import ops
from plait.frontends.common.movement import flat
from plait.frontends.torch.operators.operands import (
    as_result,
    axis_of,
    decline_if,
    widen,
    with_axis,
    working,
    working_type,
)
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import BOOL, F32, F64, Dim, Value, dims
from plait.ops import Builder
from plait.ops.cumulative import Cumulative
from plait.ops.indexing import GatherElements
from plait.ops.reduce import ReduceProd
from plait.ops.resize import as_real
from plait.ops.selection import ArgExtreme, ArgSort

Axes = Sequence[int] | int | None


def _axes(b: Builder, x: Value, dim: Axes) -> tuple[int, ...]:
    """An empty list means all of them."""
    named = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return tuple(sorted(axis_of(b, each, x.rank) for each in named)) if x.rank else ()


def _reduced(b: Builder, op: type[ops.Reduce], x: Value, axes: tuple[int, ...]) -> Value:
    return b.apply(op(axes), x) if axes else x


def reduction(
    op: type[ops.Reduce],
    c: AtenCall,
    x: Value,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: object = None,
) -> Value:
    """Elements are first rounded to the result's type, but those of a mean not to 16 bits."""
    terms = c.operand(x, working_type(c.dtype)) if op is ops.ReduceMean else working(c, x)
    return as_result(c, _reduced(c.b, op, terms, _axes(c.b, x, dim)))


def truth(every: bool, c: AtenCall, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    """Here alone, an empty list means no axis."""
    b = c.b
    axes = () if isinstance(dim, Sequence) and not dim else _axes(b, x, dim)
    op = ops.ReduceMin if every else ops.ReduceMax
    return as_result(c, _reduced(b, op, widen(b, b.cast(x, BOOL)), axes) > 0)


@lowers("var_mean.correction")
def variance_and_mean(
    c: AtenCall,
    x: Value,
    dim: Axes = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Value]:
    b, x, axes = c.b, working(c, x), _axes(c.b, x, dim)
    centred = x - (mean := _reduced(b, ops.ReduceMean, x, axes))
    count = as_real(b, dims.product(x.shape[axis] for axis in axes), x.dtype)
    freedom = b.maximum(count - c.operand(1 if correction is None else correction, x.dtype), 0)
    squares = _reduced(b, ops.ReduceSum, centred * centred, axes)
    return [as_result(c, squares / freedom), as_result(c, mean)]


@lowers("var.correction")
def variance(c: AtenCall, x: Value, dim: Axes = None, **options: Any) -> Value:
    return variance_and_mean(c, x, dim, **options)[0]


@lowers("linalg_vector_norm.default")
def vector_norm(
    c: AtenCall,
    x: Value,
    order: float = 2,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: object = None,
) -> Value:
    b, x, axes = c.b, working(c, x), _axes(c.b, x, dim)
    total, sizes = partial(_reduced, b, ops.ReduceSum, axes=axes), b.apply(ops.Abs(), x)
    if order == 0:
        y = total(b.cast(b.cast(x, BOOL), x.dtype))
    elif math.isinf(order):
        y = _reduced(b, ops.ReduceMax if order > 0 else ops.ReduceMin, sizes, axes)
    elif order == 2:
        y = b.sqrt(total(x * x))
    else:
        y = b.elementwise(ops.Pow(), total(b.elementwise(ops.Pow(), sizes, order)), 1 / order)
    return as_result(c, y)


def _position(b: Builder, x: Value, dim: int | None, greatest: bool) -> Value:
    x = flat(b, x) if dim is None else with_axis(b, x)
    return b.apply(ArgExtreme(axis_of(b, dim or 0, x.rank), greatest), widen(b, x))


def arg_extreme(
    greatest: bool, c: AtenCall, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value:
    return as_result(c, _position(c.b, x, dim, greatest))


def extreme(greatest: bool, c: AtenCall, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    values = reduction(ops.ReduceMax if greatest else ops.ReduceMin, c, x, dim)
    return [values, as_result(c, _position(c.b, x, dim, greatest), 1)]


def cumulative(
    combine: ops.Add | ops.Mul, c: AtenCall, x: Value, dim: int, *, dtype: object = None
) -> Value:
    """PyTorch accumulates float32 in float64."""
    b = c.b
    x = with_axis(b, b.cast(c.operand(x), F64 if c.dtype == F32 else working_type(c.dtype)))
    return as_result(c, b.apply(Cumulative(axis_of(b, dim, x.rank), combine), x))


def _ordered(c: AtenCall, x: Value, dim: int, count: Dim | None, descending: bool) -> list[Value]:
    b, axis = c.b, axis_of(c.b, dim, x.rank)
    x = with_axis(b, widen(b, x))
    order = b.apply(ArgSort(axis, x.shape[axis] if count is None else count, descending), x)
    return [as_result(c, b.apply(GatherElements(axis), x, order)), as_result(c, order, 1)]


@lowers("sort.default", "sort.stable")
def sort(
    c: AtenCall, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> list[Value]:
    return _ordered(c, x, dim, None, descending)


@lowers("topk.default")
def top_k(
    c: AtenCall, x: Value, k: Dim, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> list[Value]:
    """Of equal elements the first is chosen. PyTorch leaves that open."""
    decline_if(not is_sorted, "the order of its results is that of PyTorch's own algorithm")
    return _ordered(c, x, dim, k if x.rank else 1, largest)


lowers("sum.default", "sum.dim_IntList")(partial(reduction, ops.ReduceSum))
lowers("mean.default", "mean.dim")(partial(reduction, ops.ReduceMean))
lowers("prod.default", "prod.dim_int")(partial(reduction, ReduceProd))
lowers("amax.default", "max.default")(partial(reduction, ops.ReduceMax))
lowers("amin.default", "min.default")(partial(reduction, ops.ReduceMin))
lowers("any.default", "any.dim", "any.dims")(partial(truth, False))
lowers("all.default", "all.dim", "all.dims")(partial(truth, True))
lowers("argmax.default")(partial(arg_extreme, True))
lowers("argmin.default")(partial(arg_extreme, False))
lowers("max.dim")(partial(extreme, True))
lowers("min.dim")(partial(extreme, False))
lowers("cumsum.default")(partial(cumulative, ops.Add()))
lowers("cumprod.default")(partial(cumulative, ops.Mul()))
