"""Operators that read or write at positions which come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plait import ops
from plait.frontends.common.movement import expanded, flat, inverse_order
from plait.frontends.common.positions import positions, unwrapped
from plait.frontends.torch.operators.operands import (
    Operand,
    as_result,
    axis_of,
    decline_if,
    is_float,
    widen,
    with_axis,
)
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import BOOL, I64, Dim, Value, dims
from plait.ops import Builder
from plait.ops.cumulative import Cumulative
from plait.ops.indexing import GatherElements, ScatterElements, ScatterND

_COMBINE: dict[str, ops.Add | ops.Mul | ops.Min | ops.Max] = {
    "add": ops.Add(),
    "sum": ops.Add(),
    "multiply": ops.Mul(),
    "prod": ops.Mul(),
    "amin": ops.Min(),
    "amax": ops.Max(),
}


@lowers("embedding.default")
def embedding(c: AtenCall, table: Value, indices: Value, *for_gradients: object) -> Value:
    return c.b.apply(ops.Gather(0), table, unwrapped(c.b, indices, table.shape[0]))


@lowers("index_select.default")
def index_select(c: AtenCall, x: Value, dim: int, indices: Value) -> Value:
    b, x, axis = c.b, with_axis(c.b, x), axis_of(c.b, dim, x.rank)
    return as_result(c, b.apply(ops.Gather(axis), x, unwrapped(b, indices, x.shape[axis])))


@lowers("gather.default")
def gather(c: AtenCall, x: Value, dim: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    if 0 in indices.shape:  # Then its shape need not fit.
        return expanded(c.b, c.operand(0), c.shape)
    b, x, axis = c.b, with_axis(c.b, x), axis_of(c.b, dim, x.rank)
    indices = unwrapped(b, with_axis(b, indices), x.shape[axis])
    return as_result(c, b.apply(GatherElements(axis), x, indices))


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(
    c: AtenCall, x: Value, dim: int, indices: Value, source: Operand, *, reduce: str = ""
) -> Value:
    if 0 in indices.shape:
        return x
    b, x, axis = c.b, with_axis(c.b, x), axis_of(c.b, dim, x.rank)
    indices, updates = unwrapped(b, with_axis(b, indices), x.shape[axis]), c.operand(source)
    for i, (size, used) in enumerate(zip(updates.shape, indices.shape, strict=False)):
        if size != used:
            b.need.at_most(used, size, "the indices span {}, and the source only {}")
            updates = b.apply(ops.Slice(i, 0, used), updates)
    if combine := _COMBINE.get(reduce):
        x, updates = widen(b, x), widen(b, updates)
    op = ScatterElements(axis=axis, combine=combine)
    return as_result(c, b.apply(op, x, indices, expanded(b, updates, indices.shape)))


@lowers("scatter_add.default")
def scatter_add(c: AtenCall, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(c, x, dim, indices, source, reduce="add")


@lowers("scatter_reduce.two")
def scatter_reduce(
    c: AtenCall,
    x: Value,
    dim: int,
    indices: Value,
    source: Value,
    reduce: str,
    *,
    include_self: bool = True,
) -> Value:
    if reduce == "mean":
        decline_if(not is_float(x), "it averages integers")
        total = scatter_reduce(c, x, dim, indices, source, "sum", include_self=include_self)
        counts = expanded(c.b, c.operand(include_self), x.shape)
        return total / c.b.maximum(scatter(c, counts, dim, indices, 1, reduce="add"), 1)
    if not include_self:
        # An extreme is not changed by meeting one of its own candidates twice.
        neutral = {"sum": 0, "prod": 1}.get(reduce, source)
        x = scatter(c, x, dim, indices, neutral)
    return scatter(c, x, dim, indices, source, reduce=reduce)


class _Addressing(NamedTuple):
    """A list of indices, as `GatherND` takes it."""

    source_order: list[int]  # The indexed axes, and then the others.
    rows: Value
    result_order: list[int]  # From the gathered axes to PyTorch's.


def _addressing(b: Builder, x: Value, indices: Sequence[Value | None]) -> _Addressing:
    given = {axis: index for axis, index in enumerate(indices) if index}
    has_mask = any(index.dtype.kind != "i" for index in given.values())
    decline_if(has_mask, "data decides how many elements its mask selects")
    shape = b.need.broadcast(*(index.shape for index in given.values()))
    columns = (expanded(b, b.cast(index, I64), shape) for index in given.values())
    rows = b.apply(ops.Concat(len(shape)), *(b.reshape(each, (*shape, 1)) for each in columns))
    others = [axis for axis in range(x.rank) if axis not in given]
    # The indices' axes take the place of those that they address, if these are adjacent.
    place = min(given) if max(given) - min(given) < len(given) else 0
    kept = range(len(shape), len(shape) + len(others))
    return _Addressing([*given, *others], rows, [*kept[:place], *range(len(shape)), *kept[place:]])


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(c: AtenCall, x: Value, indices: Sequence[Value | None]) -> Value:
    b, given = c.b, [(axis, each) for axis, each in enumerate(indices) if each]
    if len(given) == 1 and given[0][1].dtype.kind == "i":
        return b.apply(ops.Gather(given[0][0]), x, given[0][1])
    source_order, rows, result_order = _addressing(b, x, indices)
    return b.transpose(b.apply(ops.GatherND(), b.transpose(x, source_order), rows), result_order)


@lowers("index_put.default", "_unsafe_index_put.default")
def index_put(
    c: AtenCall, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    b, values = c.b, c.operand(values)
    *skipped, mask = indices
    if mask and mask.dtype == BOOL and not any(skipped) and values.type.size == 1:
        for sizes in zip(x.shape[len(skipped) :], mask.shape, strict=False):
            b.need.equal(*sizes, "expected a mask of size {}, found {}")
        mask = b.reshape(mask, mask.shape + (1,) * (x.rank - len(skipped) - mask.rank))
        value = widen(b, b.reshape(values, ()))
        return b.where(mask, c.operand(widen(b, x) + value if accumulate else value), x)
    source_order, rows, result_order = _addressing(b, x, indices)
    x = b.transpose(x, source_order)
    gathered = ops.GatherND().infer(b.need, x.type, rows.type).shape
    values = b.reshape(values, values.shape[max(values.rank - len(gathered), 0) :])
    values = expanded(b, values, [gathered[axis] for axis in result_order])
    values = b.transpose(values, inverse_order(result_order))
    if accumulate:
        x, values = widen(b, x), widen(b, values)
    y = b.apply(ScatterND(combine=ops.Add() if accumulate else None), x, rows, values)
    return c.operand(b.transpose(y, inverse_order(source_order)))


def _diagonal(b: Builder, x: Value, offset: Dim) -> list[Value | None]:
    """The indices of a diagonal of x's first two axes."""
    starts = dims.maximum(-offset, 0), dims.maximum(offset, 0)
    count = dims.minimum(x.shape[0] - starts[0], x.shape[1] - starts[1])
    return [positions(b, dims.maximum(count, 0)) + b.extents(start) for start in starts]


def _pair_first(b: Builder, x: Value, first: int, second: int) -> list[int]:
    pair = [axis_of(b, dim, x.rank) for dim in (first, second)]
    return [*pair, *(axis for axis in range(x.rank) if axis not in pair)]


@lowers("diagonal.default")
def diagonal(c: AtenCall, x: Value, offset: Dim = 0, first: int = 0, second: int = 1) -> Value:
    x = c.b.transpose(x, _pair_first(c.b, x, first, second))
    y = index(c, x, _diagonal(c.b, x, offset))
    return c.b.transpose(y, (*range(1, y.rank), 0))


@lowers("diagonal_scatter.default")
def diagonal_scatter(
    c: AtenCall, x: Value, source: Value, offset: Dim = 0, first: int = 0, second: int = 1
) -> Value:
    b, order = c.b, _pair_first(c.b, x, first, second)
    x, source = b.transpose(x, order), b.transpose(source, (source.rank - 1, *range(x.rank - 2)))
    return b.transpose(index_put(c, x, _diagonal(b, x, offset), source), inverse_order(order))


@lowers("masked_scatter.default")
def masked_scatter(c: AtenCall, x: Value, mask: Value, source: Value) -> Value:
    """A source that is too short is an index out of range."""
    b, mask = c.b, expanded(c.b, mask, c.shape)
    taken = b.apply(Cumulative(0, ops.Add()), b.cast(flat(b, mask), I64))
    # Elements before the mask's first read a filler.
    table = b.apply(ops.Pad((1,), (0,)), flat(b, source), c.operand(0))
    return b.where(mask, b.reshape(b.apply(ops.Gather(0), table, taken), c.shape), x)
