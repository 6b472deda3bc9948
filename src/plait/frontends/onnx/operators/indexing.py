"""Operators that read or write at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from plait import ops
from plait.frontends.common.positions import floor_divmod, positions
from plait.frontends.onnx.operators.registry import lowers
from plait.frontends.onnx.operators.unschemed import lowers_unschemed
from plait.ir import F64, I64, Poly, Value
from plait.ops import Builder
from plait.ops.control import branch
from plait.ops.indexing import GatherElements, Scatter, ScatterElements, ScatterND

_BYTE = np.dtype(np.uint8)
_COMBINERS: dict[str, ops.Add | ops.Mul | ops.Min | ops.Max | None] = {
    "none": None,
    "add": ops.Add(),
    "mul": ops.Mul(),
    "min": ops.Min(),
    "max": ops.Max(),
}


@lowers("Gather")
def gather(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.apply(ops.Gather(b.need.axis(axis, x.rank)), x, indices)


@lowers("GatherElements")
def gather_elements(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.apply(GatherElements(b.need.axis(axis, x.rank)), x, indices)


@lowers("GatherND")
def gather_nd(b: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    op = ops.GatherND(batch_dims)
    if not indices.rank or isinstance(indices.shape[-1], int):
        return b.apply(op, x, indices)

    # The length of a row of indices decides the result's rank, so each length has a branch.
    def at_depth(depth: int, b: Builder) -> Sequence[Value]:
        return [b.apply(op, x, _with_depth(b, indices, depth))]

    def up_to(depth: int, b: Builder) -> Sequence[Value]:
        if depth <= 1:
            return at_depth(depth, b)
        shallower = b.extents(indices.shape[-1]) < depth
        return branch(b, shallower, partial(up_to, depth - 1), partial(at_depth, depth))

    return up_to(x.rank - batch_dims, b)[0]


@lowers_unschemed("Scatter")
@lowers("ScatterElements")
def scatter_elements(
    b: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    """Updates to one element are applied in row-major order."""
    return _scatter(b, ScatterElements(b.need.axis(axis, x.rank)), x, indices, updates, reduction)


@lowers("ScatterND")
def scatter_nd(
    b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    """Updates to one element are applied in row-major order."""
    if indices.rank and isinstance(indices.shape[-1], Poly):
        indices = _with_depth(b, indices, x.rank + indices.rank - 1 - updates.rank)
    return _scatter(b, ScatterND(), x, indices, updates, reduction)


def _with_depth(b: Builder, indices: Value, depth: int) -> Value:
    b.need.equal(depth, indices.shape[-1], "expected rows of {} indices, found {}")
    return b.reshape(indices, (*indices.shape[:-1], depth))


def _scatter(
    b: Builder, op: Scatter, x: Value, indices: Value, updates: Value, reduction: str
) -> Value:
    if reduction == "mean":
        return _scatter_mean(b, replace(op, combine=ops.Add()), x, indices, updates)
    b.need.that(reduction in _COMBINERS, f"{reduction!r} is not a reduction")
    if reduction == "none" or x.dtype.kind != "b":
        return b.apply(replace(op, combine=_COMBINERS[reduction]), x, indices, updates)
    b.need.kind("b", updates.type)
    op = replace(op, combine=ops.Max() if reduction in ("add", "max") else ops.Min())
    return b.cast(b.apply(op, b.cast(x, _BYTE), indices, b.cast(updates, _BYTE)), x.dtype)


def _scatter_mean(b: Builder, add: Scatter, x: Value, indices: Value, updates: Value) -> Value:
    """The original element counts as one of the terms."""
    b.need.kind("iuf", x.type, updates.type)
    dtype, kind = x.dtype, x.dtype.kind
    wide = np.dtype(f"{kind}8") if kind in "iu" else F64
    x, updates = b.cast(x, wide), b.cast(updates, wide)
    own, others = (b.apply(ops.Expand(v.shape), b.constant(1, wide)) for v in (x, updates))
    counts = b.apply(add, own, indices, others)
    if wide == F64:
        return b.cast(b.apply(add, x, indices, updates) / counts, dtype)
    # Each term is divided first, since the sum of the terms may overflow.
    shares = floor_divmod(b, updates, b.apply(add.gather, counts, indices))
    whole, rest = (
        b.apply(add, start, indices, share)
        for start, share in zip(floor_divmod(b, x, counts), shares, strict=True)
    )
    return b.cast(whole + rest / counts, dtype)


@lowers("ReverseSequence")
def reverse_sequence(
    b: Builder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    """A length that is negative or too great is reported as an index out of range."""
    b.need.that({batch_axis, time_axis} == {0, 1}, "its batch and time axes must be 0 and 1")
    b.need.that(x.rank >= 2, f"expected at least two axes, found {x.type}")
    order = (batch_axis, time_axis, *range(2, x.rank))
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    b.need.equal(batch, lengths.type.size, "expected {} lengths, found {}")
    time, length = positions(b, steps), b.reshape(b.cast(lengths, I64), (batch, 1))
    source = b.where(time < length, length - 1 - time, time)
    source = b.where(length < 0, b.extents(-steps - 1), source)
    y = b.apply(ops.GatherND(1), b.transpose(x, order), b.unsqueeze(source, 2))
    return b.transpose(y, order)
