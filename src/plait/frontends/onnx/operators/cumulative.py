"""Running sums and products."""

from __future__ import annotations

from plait import ops
from plait.frontends.onnx.operators.positions import flipped
from plait.frontends.onnx.operators.registry import axes_of, lowers
from plait.ir import Value
from plait.ops import Builder
from plait.ops.conversion import widened
from plait.ops.cumulative import Cumulative


@lowers("CumSum")
def cum_sum(b: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(b, ops.Add(), 0, x, axis, exclusive, reverse)


@lowers("CumProd")
def cum_prod(b: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(b, ops.Mul(), 1, x, axis, exclusive, reverse)


def _running(
    b: Builder,
    combine: ops.Add | ops.Mul,
    identity: int,
    x: Value,
    axes: Value,
    exclusive: int,
    reverse: int,
) -> Value:
    chosen = axes_of(b, axes, x.rank)
    b.need.that(len(chosen) == 1, f"expected one axis, found {len(chosen)}")
    (axis,) = chosen
    y = widened(b, flipped(b, x, axis) if reverse else x)
    if exclusive:
        shift = ops.Pad(tuple(int(i == axis) for i in range(x.rank)), (0,) * x.rank)
        y = b.apply(shift, y, b.constant(identity, y.dtype))
        y = b.apply(ops.Slice(axis, 0, x.shape[axis]), y)
    y = b.cast(b.apply(Cumulative(axis, combine), y), x.dtype)
    return flipped(b, y, axis) if reverse else y
