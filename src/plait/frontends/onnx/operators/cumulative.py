"""Running sums and products."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.formulas import running
from plait.frontends.common.movement import flipped
from plait.frontends.onnx.operators.registry import axes_of, lowers
from plait.ir import Value
from plait.ops import Builder
from plait.ops.conversion import widened
from plait.ops.cumulative import Cumulative


@lowers("CumSum")
def cum_sum(b: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(b, ops.Add(), x, axis, exclusive, reverse)


@lowers("CumProd")
def cum_prod(b: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(b, ops.Mul(), x, axis, exclusive, reverse)


def _running(
    b: Builder, combine: ops.Add | ops.Mul, x: Value, axes: Value, exclusive: int, reverse: int
) -> Value:
    chosen = axes_of(b, axes, x.rank)
    b.need.that(len(chosen) == 1, f"expected one axis, found {len(chosen)}")
    (axis,) = chosen
    y = widened(b, flipped(b, x, axis) if reverse else x)
    y = b.cast(running(b, Cumulative(axis, combine), y, exclusive), x.dtype)
    return flipped(b, y, axis) if reverse else y
