"""Operators that make, measure and rearrange tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.frontends.common.movement import pieces
from plait.frontends.common.positions import is_negative
from plait.frontends.onnx.operators.registry import (
    Ints,
    NotYetKnown,
    axes_of,
    integers,
    lowers,
    sizes,
)
from plait.ir import F32, F64, I64, Array, Dim, Value, dims
from plait.ops import Builder, contents
from plait.ops.counter import slice_at_counter

# Exporters write "to the end" as the largest 32-bit or 64-bit integer, or nearly so.
_FAR = 2**31 - 2


@lowers("Identity", takes_anything=True)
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
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
    sparse_value: Array | None = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        I64: (value_int, value_ints),
        F32: (value_float, value_floats),
        object: (value_string, value_strings),
    }
    given = [b.constant(x, dtype) for dtype, pair in forms.items() for x in pair if x is not None]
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
    first, end, step = (b.reshape(value, ()) for value in (start, limit, delta))
    b.need.that(step.scalar != 0, "its step is zero")
    dtype = start.dtype
    if dtype.kind == "i":
        (low,), (high,), (stride,) = (sizes(b, value) for value in (first, end, step))
        b.need.at_most(1, stride * stride, "its step is zero")
        count = _step_count(low, high, stride)
    else:
        # Narrow floats are stepped in float32.
        work = dtype if dtype == F64 else F32
        first, end, step = (b.cast(v, work) for v in (first, end, step))
        steps = b.apply(ops.Ceil(), b.cast(end - first, F64) / b.cast(step, F64))
        finite = b.apply(ops.Abs(), steps) < 2.0**62
        (count,) = b.read_sizes(b.cast(b.where(finite, b.maximum(steps, 0), -1), I64))
        b.need.zero(dims.minimum(count, 0), "its length is not finite")
        count = dims.maximum(count, 0)
    positions = b.cast(b.apply(ops.Iota(count)), step.dtype) * step
    return b.cast(positions if first.scalar == 0 else positions + first, dtype)


def _step_count(start: Dim, end: Dim, step: Dim) -> Dim:
    if not isinstance(step, int):
        return dims.maximum(-((start - end) // step), 0)
    distance = end - start if step > 0 else start - end
    return dims.ceil_div(dims.maximum(distance, 0), abs(step))


@lowers("Shape")
def shape_of(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.extents(x.shape[start:end])


@lowers("Size")
def size_of(b: Builder, x: Value) -> Value:
    return b.extents(x.type.size)


@lowers("Reshape")
def reshape_to_attribute(
    b: Builder, x: Value, *, shape: Sequence[int], consumed_inputs: Sequence[int] = ()
) -> Value:
    return reshape(b, x, b.constant(shape, I64))


@lowers("Reshape", since=5)
def reshape(b: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    target = sizes(b, shape)
    if contents(shape) is None or any(dims.at_most(0, size) is None for size in target):
        given = (allowzero, x.rank, *x.shape, *target)
        for axis, size in enumerate(target):
            if not (isinstance(size, int) and size > 0):
                target[axis] = _resolved(b, axis, given)
        return b.reshape(x, target)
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


def _resolved(b: Builder, axis: int, given: tuple[Dim, ...]) -> Dim:
    size = dims.call(_reshaped_size, axis, *given)
    b.need.zero(dims.minimum(size, 0), f"entry {axis} of the shape does not fit the input")
    return dims.maximum(size, 0)


def _reshaped_size(axis: int, allowzero: int, rank: int, *numbers: int) -> int:
    """What an entry of a target shape stands for, if any of them may be 0 or -1."""
    shape, target = numbers[:rank], numbers[rank:]
    target = tuple(
        n if n or allowzero else shape[i] if i < rank else -2 for i, n in enumerate(target)
    )
    others = math.prod(target[:axis] + target[axis + 1 :])
    return math.prod(shape) // others if target[axis] == -1 and others > 0 else target[axis]


@lowers("Flatten")
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else b.need.axis(axis, x.rank)
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@lowers("Squeeze")
def squeeze(b: Builder, x: Value, axes: Ints | None = None) -> Value:
    dropped = axes_of(b, axes or (), x.rank)
    if not dropped:
        dropped = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
        if any(dims.equal(size, 1) is None for size in x.shape):
            raise NotYetKnown(x, "ones")
    for axis in dropped:
        b.need.equal(1, x.shape[axis], "can only drop an axis of size {}, found {}")
    return b.squeeze(x, *dropped)


@lowers("Unsqueeze")
def unsqueeze(b: Builder, x: Value, axes: Ints) -> Value:
    return b.unsqueeze(x, *axes_of(b, axes, x.rank + len(integers(b, axes))))


@lowers("Transpose")
def transpose(b: Builder, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return b.transpose(x, perm or reversed(range(x.rank)))


@lowers("Expand")
def expand(b: Builder, x: Value, shape: Value) -> Value:
    return b.apply(ops.Expand(tuple(sizes(b, shape))), x)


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
        counts = sizes(b, split)
    elif num_outputs is not None:
        b.need.equal(num_outputs, output_count, "num_outputs is {}, but it has {} outputs")
        each = dims.ceil_div(extent, num_outputs)
        counts = [each] * (output_count - 1) + [extent - each * (output_count - 1)]
    else:
        counts = [extent // output_count] * output_count
    b.need.that(len(counts) == output_count, f"{len(counts)} sizes for {output_count} outputs")
    return pieces(b, x, counts, axis)


@lowers("Slice")
def slice_(
    b: Builder,
    x: Value,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Value:
    """Axes and steps that come from data compile the rest of the model once for each value."""
    if isinstance(starts, Value) and isinstance(ends, Value) and starts.type.size == 1:
        chosen = axes_of(b, axes or [0], x.rank)
        plain = len(chosen) == 1 and integers(b, steps or [1]) == (1,)
        if plain and (window := slice_at_counter(b, x, chosen[0], starts, ends)):
            return window
    firsts, limits = sizes(b, starts), sizes(b, ends)
    chosen = axes_of(b, axes or range(len(firsts)), x.rank)
    strides = integers(b, steps or [1] * len(firsts))
    counts_agree = len(firsts) == len(limits) == len(chosen) == len(strides)
    b.need.that(counts_agree, "its starts, ends, axes and steps differ in number")
    b.need.that(0 not in strides, "a step is zero")
    for axis, first, limit, step in zip(chosen, firsts, limits, strides, strict=True):
        extent = x.shape[axis]
        last = extent if step > 0 else extent - 1
        start = _position(b, first, extent, 0, last)
        end = _position(b, limit, extent, 0 if step > 0 else -1, last)
        is_near = abs(step) < _FAR or dims.at_most(abs(step), extent)
        count = _step_count(start, end, step) if is_near else None
        if count is None:
            b.need.at_most(extent, abs(step), "an axis of size {} is longer than the step of {}")
            step = 1 if step > 0 else -1
            count = dims.minimum(_step_count(start, end, step), 1)
        elif step == 1 and dims.at_most(0, first) and dims.at_most(limit, -1):
            count = dims.maximum(extent + limit - first, 0)  # The same, in a form that stays flat.
        x = b.apply(ops.Slice(axis, start, count, step), x)
    return x


def _position(b: Builder, index: Dim, extent: Dim, lowest: int, highest: Dim) -> Dim:
    """An index counted from the front, and clamped."""
    # The ends of int32 and int64 stand for those of the axis. What lies between is a position.
    is_far = isinstance(index, int) and (_FAR <= abs(index) <= 2**31 or abs(index) >= 2**62)
    if isinstance(index, int) and is_far and not isinstance(extent, int):
        if abs(index) < 2**62:
            b.need.at_most(extent, _FAR, "an axis of size {} is longer than the slice's {}")
        return highest if index > 0 else dims.minimum(lowest, highest)
    return dims.minimum(dims.maximum(index + is_negative(index) * extent, lowest), highest)
