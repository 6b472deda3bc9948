"""Cutting, joining, repeating and reordering tensors, as every importer does."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from plait import ops
from plait.ir import Dim, Value, dims
from plait.ops import Builder


def pieces(b: Builder, x: Value, sizes: Sequence[Dim], axis: int = -1) -> list[Value]:
    """Consecutive parts of an axis, which they fill."""
    axis = b.need.axis(axis, x.rank)
    for size in sizes:
        b.need.at_most(0, size, "expected a size of at least {}, found {}")
    b.need.equal(sum(sizes), x.shape[axis], f"expected a size of {{}} on axis {axis}, found {{}}")
    starts = accumulate(sizes, initial=0)
    return [b.apply(ops.Slice(axis, *part), x) for part in zip(starts, sizes, strict=False)]


def flipped(b: Builder, x: Value, axis: int) -> Value:
    return b.apply(ops.Slice(axis, dims.maximum(x.shape[axis] - 1, 0), x.shape[axis], -1), x)


def flat(b: Builder, x: Value) -> Value:
    return b.reshape(x, (x.type.size,))


def stack(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    return b.apply(ops.Concat(axis), *(b.unsqueeze(x, axis) for x in parts))


def zeros(b: Builder, like: Value, *shape: Dim) -> Value:
    return b.apply(ops.Expand(shape), b.constant(0, like.dtype))


def expanded(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else b.apply(ops.Expand(tuple(shape)), x)


def along_axis(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    """Shaped to broadcast along one axis."""
    return b.reshape(vector, (vector.type.size, *[1] * (rank - axis - 1)))


def inverse_order(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def to_nchw(b: Builder, x: Value) -> Value:
    return b.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def to_nhwc(b: Builder, x: Value) -> Value:
    return b.transpose(x, (0, *range(2, x.rank), 1))
