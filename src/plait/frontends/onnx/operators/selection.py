"""Operators that choose elements by their values."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.movement import flat
from plait.frontends.common.positions import floor_divmod, positions
from plait.frontends.onnx.operators.operands import sole
from plait.frontends.onnx.operators.registry import lowers, sizes
from plait.frontends.onnx.operators.shapes import flatten
from plait.ir import BOOL, Shape, Value, dims
from plait.ops import Builder
from plait.ops.conversion import widened
from plait.ops.indexing import GatherElements
from plait.ops.selection import ArgExtreme, ArgSort, nonzero


@lowers("ArgMax")
def arg_max(
    b: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    """A NaN is chosen before any number."""
    op = ArgExtreme(b.need.axis(axis, x.rank), greatest=True, last=bool(select_last_index))
    return _arg_extreme(b, op, x, keepdims)


@lowers("ArgMin")
def arg_min(
    b: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    """A NaN is chosen before any number."""
    op = ArgExtreme(b.need.axis(axis, x.rank), greatest=False, last=bool(select_last_index))
    return _arg_extreme(b, op, x, keepdims)


def _arg_extreme(b: Builder, op: ArgExtreme, x: Value, keepdims: int) -> Value:
    y = b.apply(op, widened(b, x))
    return y if keepdims else b.reshape(y, y.shape[: op.axis] + y.shape[op.axis + 1 :])


@lowers("Hardmax")
def flat_hardmax(b: Builder, x: Value, *, axis: int = 1) -> Value:
    return b.reshape(hardmax(b, flatten(b, x, axis=b.need.axis(axis, x.rank))), x.shape)


@lowers("Hardmax", since=13)
def hardmax(b: Builder, x: Value, *, axis: int = -1) -> Value:
    axis = b.need.axis(axis, x.rank)
    # An empty axis gets one element, so that there is a winner to find.
    missing = tuple(dims.maximum(1 - n, 0) if i == axis else 0 for i, n in enumerate(x.shape))
    scores = widened(b, x)
    scores = b.apply(ops.Pad((0,) * x.rank, missing), scores, b.constant(0, scores.dtype))
    winners = b.apply(ArgExtreme(axis, greatest=True), scores)
    return b.cast(b.apply(ops.Equal(), winners, positions(b, x.shape[axis], axis, x.rank)), x.dtype)


@lowers("TopK")
def top_k(
    b: Builder, x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """Results are always sorted. Of equal elements the earlier is first, and NaN is greatest."""
    axis = b.need.axis(axis, x.rank)
    (count,) = sizes(b, sole(b, k, "k")) if isinstance(k, Value) else [k]
    indices = b.apply(ArgSort(axis, count, descending=bool(largest)), widened(b, x))
    return [b.apply(GatherElements(axis), x, indices), indices]


@lowers("NonZero")
def non_zero(b: Builder, x: Value) -> Value:
    found = nonzero(b, b.cast(widened(b, x), BOOL))
    if x.rank == 0:
        return b.apply(ops.Expand((0, *found.shape)), found)
    rows = (b.reshape(row, (1, *found.shape)) for row in unravelled(b, found, x.shape))
    return b.apply(ops.Concat(0), *rows)


def unravelled(b: Builder, places: Value, shape: Shape) -> list[Value]:
    """Row-major positions, as one coordinate for each axis."""
    coordinates = []
    for size in reversed(shape[1:]):
        places, coordinate = floor_divmod(b, places, b.extents(size))
        coordinates.append(coordinate)
    return [places, *reversed(coordinates)]


@lowers("Compress")
def compress(b: Builder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    """What the condition holds past the end of the axis is ignored."""
    b.need.kind("b", condition.type)
    x, axis = (flat(b, x), 0) if axis is None else (x, b.need.axis(axis, x.rank))
    length = dims.minimum(condition.type.size, x.shape[axis])
    picks = nonzero(b, b.apply(ops.Slice(0, 0, length), flat(b, condition)))
    return b.apply(ops.Gather(axis), x, picks)
