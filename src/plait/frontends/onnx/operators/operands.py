"""Checks a node's inputs and attributes, and cuts and joins the inputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import accumulate

from plait import ops
from plait.ir import I64, Dim, Value
from plait.ops import Builder


def one_of(b: Builder, attribute: str, found: str, choices: Collection[str]) -> str:
    b.need.that(found in choices, f"{attribute} must be one of {list(choices)}, found {found!r}")
    return found


def shaped(b: Builder, name: str, x: Value, *shape: Dim | None) -> Value:
    """Require `shape`, in which None is any size, and give `x` those very dimensions."""
    b.need.that(x.rank == len(shape), f"expected {name} of rank {len(shape)}, found {x.type}")
    wanted = [found if size is None else size for size, found in zip(shape, x.shape, strict=True)]
    for axis, pair in enumerate(zip(wanted, x.shape, strict=True)):
        b.need.equal(*pair, f"expected a size of {{}} on axis {axis} of {name}, found {{}}")
    return b.reshape(x, wanted)


def quotient(b: Builder, size: Dim, count: Dim, what: str) -> Dim:
    """The size of each of `count` equal parts."""
    b.need.at_most(1, count, f"expected at least {{}} of the {what}, found {{}}")
    b.need.zero(size - size // count * count, f"cannot divide {{}} into {{}} {what}", size, count)
    return size // count


def pieces(b: Builder, x: Value, sizes: Sequence[Dim], axis: int = -1) -> list[Value]:
    """Consecutive parts of an axis, which they fill."""
    axis = b.need.axis(axis, x.rank)
    b.need.equal(sum(sizes), x.shape[axis], f"expected a size of {{}} on axis {axis}, found {{}}")
    starts = accumulate(sizes, initial=0)
    return [b.apply(ops.Slice(axis, *part), x) for part in zip(starts, sizes, strict=False)]


def layer(b: Builder, x: Value, index: int) -> Value:
    """`x[index]`, which the caller knows to exist."""
    return b.squeeze(b.apply(ops.Slice(0, index, 1), x), 0)


def stack(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    return b.apply(ops.Concat(axis), *(b.unsqueeze(x, axis) for x in parts))


def zeros(b: Builder, like: Value, *shape: Dim) -> Value:
    return b.apply(ops.Expand(shape), b.constant(0, like.dtype))


def rows_of(b: Builder, table: Value, indices: Value) -> Value:
    """`table[indices]`, where a negative index is an error and does not count from the end."""
    b.need.kind("i", indices.type)
    indices = b.cast(indices, I64)
    too_low = indices - b.extents(table.shape[0])
    negative = indices < 0
    return b.apply(ops.Gather(0), table, b.where(negative, too_low, indices))


def below(b: Builder, x: Value, limit: Dim) -> Value:
    """`x` as int64. The call fails unless each element is at least 0 and less than `limit`."""
    return rows_of(b, b.apply(ops.Iota(limit)), x)
