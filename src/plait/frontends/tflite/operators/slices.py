"""Operators that cut, pad or rearrange a tensor by position."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from plait import ops
from plait.frontends.common.movement import flipped
from plait.frontends.common.positions import is_negative
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.shapes import require_one_scale
from plait.frontends.tflite.registry import on_stored
from plait.ir import Dim, Value, dims
from plait.ops import Builder
from plait.support.errors import ModelError


def cut(b: Builder, x: Value, axis: int, start: Dim, count: Dim) -> Value:
    b.need.at_most(0, start, "expected a start of at least {}, found {}")
    b.need.at_most(0, count, "expected a size of at least {}, found {}")
    b.need.at_most(start + count, x.shape[axis], "a slice ends at {}, past a size of {}")
    return x if (start, count) == (0, x.shape[axis]) else b.apply(ops.Slice(axis, start, count), x)


def stored_zero(op: Operation) -> Value:
    """The element of the result that stands for zero."""
    result = op.result()
    zero = result.quantisation.zero_points[0] if result.quantisation else 0
    return op.b.cast(op.b.constant(zero), op.input(0).dtype)


@on_stored("SLICE")
def slice_(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    starts, sizes = op.sizes(1, x.rank), op.sizes(2, x.rank)
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        b.need.at_most(-1, size, "expected a size of at least {}, found {}")
        count = dims.maximum(size, 0) + is_negative(size) * (x.shape[axis] - start)
        x = cut(b, x, axis, start, count)
    return x


@on_stored("STRIDED_SLICE")
def strided_slice(op: Operation) -> Value:
    """Python's indexing. Each mask has a bit for each entry of the subscript."""
    b, x, options = op.b, op.input(0), op.options
    steps = op.integers(3)
    begins, ends = op.sizes(1, len(steps)), op.sizes(2, len(steps))

    def entries(mask: int) -> set[int]:
        return {i for i in range(min(len(steps), 32)) if mask >> i & 1}

    ellipses = entries(options.ellipsis_mask)
    new_axes = entries(options.new_axis_mask) - ellipses
    skipped = x.rank - (len(steps) - len(ellipses) - len(new_axes))
    b.need.that(len(ellipses) < 2 and skipped >= 0, f"its subscript does not fit {x.type}")
    axis = 0
    shape: list[Dim] = []
    for i, step in enumerate(steps):
        if i in ellipses:
            shape += x.shape[axis : axis + skipped]
            axis += skipped
            continue
        if i in new_axes:
            shape.append(1)
            continue
        size = x.shape[axis]
        begin = None if i in entries(options.begin_mask) else begins[i]
        if i in entries(options.shrink_axis_mask):
            x = cut(b, x, axis, 0 if begin is None else begin + is_negative(begin) * size, 1)
        else:
            end = None if i in entries(options.end_mask) else ends[i]
            start, count = _strided_range(begin, end, step, size, bool(options.offset))
            if (start, count, step) != (0, size, 1):
                x = b.apply(ops.Slice(axis, start, count, step), x)
            shape.append(count)
        axis += 1
    return b.reshape(x, (*shape, *x.shape[axis:]))


def _strided_range(
    begin: Dim | None, end: Dim | None, step: int, size: Dim, end_is_offset: bool
) -> tuple[Dim, Dim]:
    """The start and the count."""
    if step == 0:
        raise ModelError("a stride is zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def within(index: Dim) -> Dim:
        return dims.minimum(dims.maximum(index + is_negative(index) * size, low), high)

    first, last = (low, high) if step > 0 else (high, low)
    start = first if begin is None else within(begin)
    stop = last if end is None else within(end + start if end_is_offset else end)
    distance = stop - start if step > 0 else start - stop
    return start, dims.ceil_div(dims.maximum(distance, 0), abs(step))


@on_stored("REVERSE_V2")
def reverse(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    for axis in sorted({b.need.axis(axis, x.rank) for axis in op.integers(1)}):
        x = flipped(b, x, axis)
    return x


def _sides(op: Operation, index: int, count: int) -> tuple[tuple[Dim, ...], tuple[Dim, ...]]:
    """The amounts before and after, from a matrix with a row for each of `count` axes."""
    amounts = op.sizes(index, 2 * count)
    return tuple(amounts[::2]), tuple(amounts[1::2])


@on_stored("PAD", "PADV2")
def pad(op: Operation) -> Value:
    b, x, given = op.b, op.input(0), op.optional(2)
    if given is not None:
        require_one_scale(op, [2])
    fill = stored_zero(op) if given is None else b.reshape(given, ())
    return b.apply(ops.Pad(*_sides(op, 1, x.rank)), x, fill)


@on_stored("MIRROR_PAD")
def mirror_pad(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    b.need.that(op.options.mode in (0, 1), f"it has the unknown mode {op.options.mode}")
    edge = 1 - op.options.mode  # REFLECT leaves the edge out, and SYMMETRIC repeats it.
    for axis, (before, after) in enumerate(zip(*_sides(op, 1, x.rank), strict=True)):
        if (before, after) != (0, 0):
            head = cut(b, x, axis, edge, before)
            tail = cut(b, x, axis, x.shape[axis] - edge - after, after)
            x = b.apply(ops.Concat(axis), flipped(b, head, axis), x, flipped(b, tail, axis))
    return x


def _blocks(op: Operation) -> list[int]:
    blocks = op.integers(1)
    fits = min(blocks, default=0) > 0 and len(blocks) < op.input(0).rank
    op.b.need.that(fits, f"blocks of {blocks} do not fit {op.input(0).type}")
    return blocks


def shuffled(
    b: Builder, x: Value, split: Sequence[Dim], order: Sequence[int], joined: Sequence[Dim]
) -> Value:
    rest = range(len(order), len(split))
    return b.reshape(b.transpose(b.reshape(x, split), (*order, *rest)), joined)


@on_stored("SPACE_TO_BATCH_ND")
def space_to_batch(op: Operation) -> Value:
    b, x, blocks = op.b, op.input(0), _blocks(op)
    n, rest = len(blocks), x.shape[len(blocks) + 1 :]
    before, after = ((0, *side, *[0] * len(rest)) for side in _sides(op, 2, n))
    x = b.apply(ops.Pad(before, after), x, stored_zero(op))
    space = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    split = (x.shape[0], *chain(*zip(space, blocks, strict=True)), *rest)
    order = (*range(2, 2 * n + 1, 2), 0, *range(1, 2 * n, 2))
    return shuffled(b, x, split, order, (x.shape[0] * dims.product(blocks), *space, *rest))


@on_stored("BATCH_TO_SPACE_ND")
def batch_to_space(op: Operation) -> Value:
    b, x, blocks = op.b, op.input(0), _blocks(op)
    n, batch = len(blocks), x.shape[0] // dims.product(blocks)
    space = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
    order = (n, *(axis for i in range(n) for axis in (n + 1 + i, i)))
    y = shuffled(b, x, (*blocks, batch, *x.shape[1:]), order, (batch, *space, *x.shape[n + 1 :]))
    for axis, (before, after) in enumerate(zip(*_sides(op, 2, n), strict=True), start=1):
        y = cut(b, y, axis, before, y.shape[axis] - before - after)
    return y


@on_stored("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def space_and_depth(op: Operation) -> Value:
    b, x, k = op.b, op.input(0, 4), op.options.block_size
    b.need.that(k > 0, f"expected a positive block size, found {k}")
    n, h, w, c = x.shape
    if op.type == "SPACE_TO_DEPTH":
        split, joined = (n, h // k, k, w // k, k, c), (n, h // k, w // k, c * k * k)
    else:
        split, joined = (n, h, w, k, k, c // (k * k)), (n, h * k, w * k, c // (k * k))
    return shuffled(b, x, split, (0, 1, 3, 2), joined)
