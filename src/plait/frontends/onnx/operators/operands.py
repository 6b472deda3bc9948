"""Checks a node's inputs and attributes, and cuts and joins the inputs."""

from __future__ import annotations

from collections.abc import Collection

from plait import ops
from plait.frontends.common.positions import unwrapped
from plait.ir import Dim, Value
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


def layer(b: Builder, x: Value, index: int) -> Value:
    """`x[index]`, which the caller knows to exist."""
    return b.squeeze(b.apply(ops.Slice(0, index, 1), x), 0)


def rows_of(b: Builder, table: Value, indices: Value) -> Value:
    """`table[indices]`, where a negative index is an error and does not count from the end."""
    b.need.kind("i", indices.type)
    return b.apply(ops.Gather(0), table, unwrapped(b, indices, table.shape[0]))


def below(b: Builder, x: Value, limit: Dim) -> Value:
    """`x` as int64. The call fails unless each element is at least 0 and less than `limit`."""
    return rows_of(b, b.apply(ops.Iota(limit)), x)


def sole(b: Builder, x: Value, name: str) -> Value:
    """An input that holds one number, as a scalar."""
    b.need.equal(1, x.type.size, f"expected {{}} element in {name}, found {{}}")
    return b.reshape(x, ())
