"""Operators that cut tensors, join them or pad them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from plait import ops
from plait.frontends.common.movement import expanded, pieces
from plait.frontends.common.positions import is_negative, positions
from plait.frontends.torch.operators.operands import Scalar, as_result, axis_of, fixed, with_axis
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import Dim, Value, dims
from plait.ops import Builder
from plait.ops.indexing import ScatterElements

# The end of a slice that has none. No size comes near it, and sums of it would overflow.
_ENDLESS = 2**62


def _from_front(index: Dim, size: Dim) -> Dim:
    if dims.at_most(0, index):
        return index
    return index + size * is_negative(index)


def _bound(index: Dim | None, size: Dim, default: Dim) -> Dim:
    if index is None:
        return default
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return size if index > 0 else 0
    return dims.minimum(dims.maximum(_from_front(index, size), 0), size)


def _range(
    b: Builder, x: Value, axis: int, start: Dim | None, end: Dim | None, step: Dim, count: Dim
) -> ops.Slice:
    """`count` is PyTorch's formula: simpler than ours, but true only under its assumptions."""
    size, (step,) = x.shape[axis], fixed([step], "its step")
    first, last = _bound(start, size, 0), _bound(end, size, size)
    found = dims.ceil_div(dims.maximum(last - first, 0), step)
    b.need.equal(count, found, "PyTorch expects a slice of {} elements, but it has {}")
    return ops.Slice(axis, first, count, step)


def _single(b: Builder, x: Value, axis: int, index: Dim) -> ops.Slice:
    size = x.shape[axis]
    b.need.at_most(index + 1, size, "an index needs a size of {}, found {}")
    b.need.at_most(-index, size, "an index needs a size of {}, found {}")
    return ops.Slice(axis, _from_front(index, size), 1)


@lowers("slice.Tensor")
def slice_(
    c: AtenCall,
    x: Value,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Value:
    axis = axis_of(c.b, dim, x.rank)
    part = _range(c.b, x, axis, start, end, step, c.shape[axis])
    return x if part.count == x.shape[axis] else c.b.apply(part, x)


@lowers("select.int")
def select(c: AtenCall, x: Value, dim: int, index: Dim) -> Value:
    b, axis = c.b, axis_of(c.b, dim, x.rank)
    return b.reshape(b.squeeze(b.apply(_single(b, x, axis, index), x), axis), c.shape)


@lowers("split_with_sizes.default")
def split(c: AtenCall, x: Value, sizes: Sequence[Dim], dim: int = 0) -> list[Value]:
    return pieces(c.b, x, sizes, axis_of(c.b, dim, x.rank))


def _joined(c: AtenCall, parts: Sequence[Value], axis: int) -> Value:
    parts = [c.operand(part) for part in parts if 0 not in part.shape]
    if len(parts) > 1:
        return c.b.apply(ops.Concat(axis), *parts)
    return parts[0] if parts else expanded(c.b, c.operand(0), c.shape)


@lowers("cat.default")
def concatenate(c: AtenCall, parts: Sequence[Value], dim: int = 0) -> Value:
    """An empty vector may be joined to a tensor of any rank."""
    return _joined(c, parts, dim % len(c.shape))


def _replaced(c: AtenCall, x: Value, part: ops.Slice, source: Value) -> Value:
    b, axis, source = c.b, part.axis, c.operand(source)
    if part.step == 1:
        end = part.start + part.count
        before = b.apply(ops.Slice(axis, 0, part.start), x)
        after = b.apply(ops.Slice(axis, end, x.shape[axis] - end), x)
        return _joined(c, [before, source, after], axis)
    places = positions(b, part.count, axis, x.rank) * part.step + b.extents(part.start)
    return b.apply(ScatterElements(axis=axis), x, expanded(b, places, source.shape), source)


@lowers("slice_scatter.default")
def slice_scatter(
    c: AtenCall,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Value:
    axis = axis_of(c.b, dim, x.rank)
    return _replaced(c, x, _range(c.b, x, axis, start, end, step, source.shape[axis]), source)


@lowers("select_scatter.default")
def select_scatter(c: AtenCall, x: Value, source: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(c.b, dim, x.rank)
    source = c.b.reshape(source, (*source.shape[:axis], 1, *source.shape[axis:]))
    return _replaced(c, x, _single(c.b, x, axis, index), source)


@lowers("unfold.default")
def unfold(c: AtenCall, x: Value, dim: int, size: Dim, step: Dim) -> Value:
    b, x, axis = c.b, with_axis(c.b, x), axis_of(c.b, dim, x.rank)
    b.need.at_most(size, x.shape[axis], "a window of {} does not fit into {}")
    starts = positions(b, (x.shape[axis] - size) // step + 1, 0, 2) * b.extents(step)
    y = b.apply(ops.Gather(axis), x, starts + positions(b, size))
    return as_result(c, b.transpose(y, (*range(axis + 1), *range(axis + 2, y.rank), axis + 1)))


def _sides(x: Value, amounts: Sequence[Dim]) -> tuple[list[Dim], list[Dim]]:
    """PyTorch lists pairs from the last axis backwards."""
    backwards = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    return backwards[0::2][::-1], backwards[1::2][::-1]


@lowers("constant_pad_nd.default")
def constant_pad(c: AtenCall, x: Value, amounts: Sequence[Dim], fill: Scalar = 0) -> Value:
    b, sides = c.b, _sides(x, amounts)
    for axis, pair in enumerate(zip(*sides, strict=True)):
        front, back = (dims.maximum(-amount, 0) for amount in pair)
        if front + back != 0:
            b.need.at_most(front + back, x.shape[axis], "cannot cut {} elements off {}")
            x = b.apply(ops.Slice(axis, front, x.shape[axis] - front - back), x)
    before, after = (tuple(dims.maximum(amount, 0) for amount in side) for side in sides)
    return b.apply(ops.Pad(before, after), x, c.operand(fill)) if x.rank else x


def border_pad(reflect: bool, c: AtenCall, x: Value, amounts: Sequence[Dim]) -> Value:
    b = c.b
    for axis, (before, after) in reversed(list(enumerate(zip(*_sides(x, amounts), strict=True)))):
        if before == after == 0:
            continue
        size = x.shape[axis]
        last = b.extents(size - 1)
        places = positions(b, before + size + after) - b.extents(before)
        if reflect:
            b.need.at_most(dims.maximum(before, after), size - 1, "cannot reflect {} out of {}")
            places = last - b.apply(ops.Abs(), last - b.apply(ops.Abs(), places))
        else:
            places = b.minimum(b.maximum(places, 0), last)
        x = b.apply(ops.Gather(axis), x, places)
    return x


for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d.default")(partial(border_pad, True))
    lowers(f"replication_pad{_rank}d.default")(partial(border_pad, False))
