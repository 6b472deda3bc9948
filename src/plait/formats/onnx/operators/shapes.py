"""Operators that make, measure and rearrange tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from plait import ops
from plait.errors import UnsupportedError
from plait.formats.onnx.operators.registry import Ints, axes_of, integers, lowers, sizes
from plait.ir import F32, I64, Array, Dim, Poly, Value, dims
from plait.ops import Builder

# Exporters write "to the end" as the largest 32-bit or 64-bit integer, or nearly so.
_FAR = 2**31 - 2


@lowers("Identity")
def identity(b: Builder, x: Value) -> Value:
    return x


@lowers("Constant")
def constant(
    b: Builder,
    *,
    value: Array | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
) -> Value:
    forms = (value, value_int, value_ints, value_float, value_floats)
    given = [
        b.constant(form, dtype)
        for form, dtype in zip(forms, (None, I64, I64, F32, F32), strict=True)
        if form is not None
    ]
    b.need.that(len(given) == 1, f"expected one value, found {len(given)}")
    return given[0]


@lowers("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros(1, F32) if value is None else value
    b.need.that(fill.size == 1, f"expected one value, found {fill.size}")
    return expand(b, b.constant(fill.reshape(())), shape)


@lowers("Range")
def range_(b: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    b.need.kind("if", start.type, limit.type, delta.type)
    start, limit, delta = (b.reshape(value, ()) for value in (start, limit, delta))
    if delta.scalar is None:
        raise UnsupportedError("its step must be constant")
    b.need.that(delta.scalar != 0, "its step is zero")
    count: Dim
    if start.dtype.kind == "i":
        (first,), (end,) = sizes(b, start, "start"), sizes(b, limit, "limit")
        count = _step_count(first, end, int(delta.scalar))
    elif start.scalar is not None and limit.scalar is not None:
        steps = (limit.scalar - start.scalar) / delta.scalar
        b.need.that(math.isfinite(steps), "its length is not finite")
        count = max(math.ceil(steps), 0)
    else:
        raise UnsupportedError("the ends of a range of floats must be constant")
    positions = b.mul(b.cast(b.apply(ops.Iota(count)), start.dtype), delta)
    return positions if start.scalar == 0 else b.add(positions, start)


def _step_count(start: Dim, end: Dim, step: int) -> Dim:
    distance = end - start if step > 0 else start - end
    return dims.ceil_div(dims.maximum(distance, 0), abs(step))


@lowers("Shape")
def shape_of(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.extents(x.shape[start:end])


@lowers("Size")
def size_of(b: Builder, x: Value) -> Value:
    return b.extents(x.type.size)


@lowers("Reshape")
def reshape(b: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    target = sizes(b, shape, "shape")
    for axis, size in enumerate(() if allowzero else target):
        if size == 0:
            target[axis] = x.shape[b.need.axis(axis, x.rank)]
        elif axis < x.rank and size != x.shape[axis]:
            # A computed size that turns out to be zero would mean "as in the input".
            ambiguous = dims.maximum(1 - size * size, 0) * x.shape[axis]
            b.need.zero(ambiguous, "a computed size of zero would stand for {}", x.shape[axis])
    b.need.that(target.count(-1) <= 1, f"the shape {target} has more than one -1")
    if -1 in target:
        others = dims.product(size for size in target if size != -1)
        b.need.that(others != 0, f"the -1 in the shape {target} could be any size")
        target[target.index(-1)] = x.type.size // others
    return b.reshape(x, target)


@lowers("Flatten")
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else b.need.axis(axis, x.rank)
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@lowers("Squeeze")
def squeeze(b: Builder, x: Value, axes: Ints | None = None) -> Value:
    dropped = axes_of(b, axes or (), x.rank)
    if not dropped:
        dropped = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
        for size in x.shape:
            if size != 1:
                complaint = "without axes, a size of {} here would change the result's rank"
                b.need.zero(dims.maximum(1 - (size - 1) * (size - 1), 0), complaint, size)
    for axis in dropped:
        b.need.equal(1, x.shape[axis], "can only drop an axis of size {}, found {}")
    return b.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


@lowers("Unsqueeze")
def unsqueeze(b: Builder, x: Value, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_of(b, axes, x.rank + len(sizes(b, axes, "axes")))):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


@lowers("Transpose")
def transpose(b: Builder, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return b.transpose(x, perm or reversed(range(x.rank)))


@lowers("Expand")
def expand(b: Builder, x: Value, shape: Value) -> Value:
    return b.apply(ops.Expand(tuple(sizes(b, shape, "shape"))), x)


@lowers("Concat")
def concat(b: Builder, *parts: Value, axis: int) -> Value:
    return b.apply(ops.Concat(b.need.axis(axis, parts[0].rank)), *parts)


@lowers("Split")
def split(
    b: Builder,
    x: Value,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Value]:
    axis = b.need.axis(axis, x.rank)
    extent = x.shape[axis]
    if split:
        counts = sizes(b, split, "sizes")
    elif num_outputs is not None:
        b.need.equal(num_outputs, output_count, "num_outputs is {}, but it has {} outputs")
        each = dims.ceil_div(extent, num_outputs)
        counts = [each] * (output_count - 1) + [extent - each * (output_count - 1)]
    else:
        counts = [extent // output_count] * output_count
    b.need.that(len(counts) == output_count, f"{len(counts)} sizes for {output_count} outputs")
    for count in counts:
        b.need.at_most(0, count, "expected a size of at least {}, found {}")
    *starts, total = accumulate(counts, initial=0)
    b.need.equal(total, extent, "parts of {} in all do not split an axis of size {}")
    return [b.apply(ops.Slice(axis, *part), x) for part in zip(starts, counts, strict=True)]


@lowers("Slice")
def slice_(
    b: Builder,
    x: Value,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Value:
    firsts, limits = sizes(b, starts, "starts"), sizes(b, ends, "ends")
    chosen = axes_of(b, axes or range(len(firsts)), x.rank)
    strides = integers(b, steps or [1] * len(firsts), "steps")
    counts_agree = len(firsts) == len(limits) == len(chosen) == len(strides)
    b.need.that(counts_agree, "its starts, ends, axes and steps differ in number")
    b.need.that(0 not in strides, "a step is zero")
    for axis, first, limit, step in zip(chosen, firsts, limits, strides, strict=True):
        extent = x.shape[axis]
        last = extent if step > 0 else extent - 1
        start = _position(b, first, extent, 0, last)
        end = _position(b, limit, extent, 0 if step > 0 else -1, last)
        count = _step_count(start, end, step) if abs(step) < _FAR else None
        if count is None:
            step = 1 if step > 0 else -1
            count = dims.minimum(_step_count(start, end, step), 1)
        elif step == 1 and dims.at_most(0, first) and dims.at_most(limit, -1):
            count = dims.maximum(extent + limit - first, 0)  # The same, in a form that stays flat.
        x = b.apply(ops.Slice(axis, start, count, step), x)
    return x


def _position(b: Builder, index: Dim, extent: Dim, lowest: int, highest: Dim) -> Dim:
    """An index counted from the front, and clamped."""
    if isinstance(index, int) and abs(index) >= _FAR and not isinstance(extent, int):
        if abs(index) < 2**62:
            b.need.at_most(extent, _FAR, "an axis of size {} is longer than the slice's {}")
        return highest if index > 0 else dims.minimum(lowest, highest)
    is_negative = dims.minimum(dims.maximum(-index, 0), 1)
    return dims.minimum(dims.maximum(index + is_negative * extent, lowest), highest)


@lowers("Pad")
def pad(
    b: Builder,
    x: Value,
    pads: Ints,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    if mode != "constant":
        raise UnsupportedError(f"the mode {mode!r} is not supported")
    amounts, chosen = sizes(b, pads, "pads"), axes_of(b, axes or range(x.rank), x.rank)
    b.need.that(len(amounts) == 2 * len(chosen), f"{len(amounts)} pads for {len(chosen)} axes")
    sides = [dict(zip(chosen, amounts[start:], strict=False)) for start in (0, len(chosen))]
    before, after = (tuple(dims.maximum(s.get(i, 0), 0) for i in range(x.rank)) for s in sides)
    if isinstance(value, float):
        b.need.kind("f", x.type)
    fill = b.reshape(value, ()) if isinstance(value, Value) else b.constant(value or 0, x.dtype)
    x = b.apply(ops.Pad(before, after), x, fill)
    for axis in chosen:  # Negative amounts crop.
        front, back = (dims.maximum(-side[axis], 0) for side in sides)
        b.need.at_most(front + back, x.shape[axis], "cannot crop {} from an axis of size {}")
        x = b.apply(ops.Slice(axis, front, x.shape[axis] - front - back), x)
    return x


@lowers("Gather")
def gather(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.apply(ops.Gather(b.need.axis(axis, x.rank)), x, indices)


@lowers("GatherND")
def gather_nd(b: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if indices.rank and isinstance(indices.shape[-1], Poly):
        raise UnsupportedError(f"the last size of its indices must be fixed, found {indices.type}")
    return b.apply(ops.GatherND(batch_dims), x, indices)
