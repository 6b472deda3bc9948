"""Unique, as a stable sort and a comparison of neighbours."""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.frontends.common.movement import flat
from plait.frontends.common.positions import positions
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import BOOL, I64, Value, dims
from plait.ops import Builder
from plait.ops.control import Iteration, loop
from plait.ops.conversion import widened
from plait.ops.cumulative import Cumulative
from plait.ops.indexing import ScatterElements
from plait.ops.selection import ArgSort, nonzero

_BYTE = np.dtype(np.uint8)


@lowers("Unique")
def unique(b: Builder, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    """All NaNs count as one value, which is the greatest."""
    x, axis = (flat(b, x), 0) if axis is None else (x, b.need.axis(axis, x.rank))
    length, others = x.shape[axis], [i for i in range(x.rank) if i != axis]
    keys = b.cast(x, _BYTE) if x.dtype == BOOL else widened(b, x)
    width = dims.product(x.shape[i] for i in others)
    keys = b.reshape(b.transpose(keys, (*others, axis)), (width, length))

    order = _lexical_order(b, keys)
    is_first = _opens_run(b, b.apply(ops.Gather(1), keys, order))
    starts = nonzero(b, is_first)
    ends = b.apply(ops.Concat(0), starts, b.extents([length]))
    counts = b.apply(ops.Slice(0, 1, starts.shape[0]), ends) - starts
    firsts = _take(b, order, starts)
    runs = b.apply(Cumulative(0, ops.Add()), b.cast(is_first, I64)) - 1
    inverse = _take(b, runs, _inverted(b, order))
    if not sorted:
        arrival = _sorting(b, firsts)
        firsts, counts = _take(b, firsts, arrival), _take(b, counts, arrival)
        inverse = _take(b, _inverted(b, arrival), inverse)
    return [b.apply(ops.Gather(axis), x, firsts), firsts, inverse, counts]


def _lexical_order(b: Builder, keys: Value) -> Value:
    """The order of the columns: stable sorts by each row, from the last to the first."""
    width, length = keys.shape
    if width == 1:
        return _sorting(b, flat(b, keys))

    def refine(b: Builder, turn: Value, order: Value) -> Iteration:
        row = _take(b, keys, b.extents(width - 1) - turn)
        return Iteration([_take(b, order, _sorting(b, _take(b, row, order)))])

    (order,), _ = loop(b, width, [positions(b, length)], refine)
    return order


def _opens_run(b: Builder, keys: Value) -> Value:
    """Whether each column is the first, or differs from the one before it."""
    length = keys.shape[1]
    place = positions(b, length)
    earlier = b.apply(ops.Gather(1), keys, b.maximum(place - 1, 0))
    same = b.apply(ops.Equal(), keys, earlier)
    if keys.dtype.kind == "f":
        same |= b.apply(ops.IsNaN(), keys) & b.apply(ops.IsNaN(), earlier)
    differs = b.apply(ops.ReduceMax((0,)), b.cast(~same, _BYTE))
    return b.cast(flat(b, differs), BOOL) | b.elementwise(ops.Equal(), place, 0)


def _take(b: Builder, x: Value, indices: Value) -> Value:
    return b.apply(ops.Gather(0), x, indices)


def _sorting(b: Builder, keys: Value) -> Value:
    return b.apply(ArgSort(0, keys.shape[0]), keys)


def _inverted(b: Builder, order: Value) -> Value:
    return b.apply(ScatterElements(0), order, order, positions(b, order.shape[0]))
