"""Operators that choose each element by comparing positions."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.movement import flat
from plait.frontends.common.positions import positions
from plait.frontends.onnx.files import element_type
from plait.frontends.onnx.operators.operands import sole
from plait.frontends.onnx.operators.registry import lowers, sizes
from plait.ir import I64, Value
from plait.ops import Builder


def _diagonals(b: Builder, x: Value) -> Value:
    """For each element of x's matrices, how far it lies above the main diagonal."""
    rows, columns = x.shape[-2:]
    return positions(b, columns) - positions(b, rows, 0, 2)


@lowers("Trilu")
def trilu(b: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    b.need.that(x.rank >= 2, f"expected matrices, found {x.type}")
    diagonal, edge = _diagonals(b, x), sole(b, k, "k") if k else 0
    return b.where(diagonal < edge if upper else edge < diagonal, 0, x)


@lowers("EyeLike")
def eye_like(b: Builder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    b.need.that(x.rank == 2, f"expected a matrix, found {x.type}")
    ones = b.elementwise(ops.Equal(), _diagonals(b, x), k)
    return b.cast(ones, x.dtype if dtype is None else element_type(dtype))


@lowers("OneHot")
def one_hot(b: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """As in ONNX Runtime, a negative index counts from the end in opset 9 too."""
    axis = b.need.axis(axis, indices.rank + 1)
    (count,) = sizes(b, b.cast(sole(b, depth, "its depth"), I64))
    b.need.at_most(0, count, "expected a depth of at least {}, found {}")
    b.need.equal(2, values.type.size, "expected {} values, found {}")
    off, on = (b.apply(ops.Slice(0, i, 1), flat(b, values)) for i in range(2))
    index = b.unsqueeze(b.cast(indices, I64), axis)
    index = b.where(index < 0, index + b.extents(count), index)
    return b.where(b.apply(ops.Equal(), index, positions(b, count, axis, index.rank)), on, off)
