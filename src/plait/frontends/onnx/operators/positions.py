"""Arithmetic on positions, which the lowerings that index or mask tensors share."""

from __future__ import annotations

from plait import ops
from plait.ir import Dim, Value, dims
from plait.ops import Builder


def positions(b: Builder, count: Dim, axis: int = 0, rank: int = 1) -> Value:
    """0 to count - 1 along one axis, shaped to broadcast against a tensor of `rank` axes."""
    return b.reshape(b.apply(ops.Iota(count)), (count if i == axis else 1 for i in range(rank)))


def floor_divmod(b: Builder, x: Value, divisor: Value) -> tuple[Value, Value]:
    """Python's `divmod` of integers, for a positive divisor."""
    quotient = x / divisor
    rest = x - quotient * divisor
    borrow = b.cast(rest < 0, x.dtype)
    return quotient - borrow, rest + borrow * divisor


def flat(b: Builder, x: Value) -> Value:
    return b.reshape(x, (x.type.size,))


def flipped(b: Builder, x: Value, axis: int) -> Value:
    return b.apply(ops.Slice(axis, dims.maximum(x.shape[axis] - 1, 0), x.shape[axis], -1), x)


def sole(b: Builder, x: Value, name: str) -> Value:
    """An input that holds one number, as a scalar."""
    b.need.equal(1, x.type.size, f"expected {{}} element in {name}, found {{}}")
    return b.reshape(x, ())
