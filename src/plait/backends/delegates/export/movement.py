"""Forms of the ops that move elements by position, and of those that make them from sizes."""

from __future__ import annotations

from collections.abc import Sequence

from plait import ops
from plait.backends.delegates.export.writer import OnnxTensor, Writer, form
from plait.ir import Dim, Value, dims


@form(ops.Reshape)
def reshape(w: Writer, op: ops.Reshape, x: Value) -> OnnxTensor:
    """Fusions look for constant targets, in which 0 keeps a size and -1 takes what is left."""
    kept = [0 if i < x.rank and size == x.shape[i] else size for i, size in enumerate(op.shape)]
    unknown = [size for size in op.shape if not isinstance(size, int)]
    is_constant = len(unknown) == 1 or all(isinstance(size, int) for size in kept)
    if 0 in op.shape or not unknown or not is_constant:
        return w.reshape(x, op.shape)
    stand_in = -1 if len(unknown) == 1 else 0
    return w.op("Reshape", x, w.sizes(n if isinstance(n, int) else stand_in for n in op.shape))


@form(ops.Transpose)
def transpose(w: Writer, op: ops.Transpose, x: Value) -> OnnxTensor:
    return w.op("Transpose", x, perm=op.order) if x.rank > 1 else w.tensor(x)


@form(ops.Expand)
def expand(w: Writer, op: ops.Expand, x: Value) -> OnnxTensor:
    return w.op("Expand", x, w.sizes(op.shape))


def cut(w: Writer, x: Value | OnnxTensor, axis: int, start: Dim, count: Dim) -> OnnxTensor:
    return w.op("Slice", x, w.sizes([start]), w.sizes([start + count]), w.sizes([axis]))


@form(ops.Slice)
def slice_(w: Writer, op: ops.Slice, x: Value) -> OnnxTensor:
    if op.step == 1:
        return cut(w, x, op.axis, op.start, op.count)
    step = max(-(2**31), min(op.step, 2**31)) if dims.at_most(op.count, 1) else op.step
    # Going down, the bounds count from the end of the axis, since -1 cannot precede its start.
    start = op.start if step > 0 else op.start - x.shape[op.axis]
    bounds = (start, start + step * op.count, op.axis, step)
    return w.op("Slice", x, *(w.sizes([bound]) for bound in bounds))


@form(ops.Concat)
def concat(w: Writer, op: ops.Concat, *parts: Value) -> OnnxTensor:
    return w.op("Concat", *parts, axis=op.axis)


def padded(
    w: Writer,
    x: Value | OnnxTensor,
    before: Sequence[Dim],
    after: Sequence[Dim],
    fill: Value | float,
) -> OnnxTensor:
    if all(amount == 0 for amount in (*before, *after)):
        return w.tensor(x)
    value = fill if isinstance(fill, Value) else w.constant(fill, x.dtype)
    return w.op("Pad", x, w.sizes([*before, *after]), value)


@form(ops.Pad)
def pad(w: Writer, op: ops.Pad, x: Value, fill: Value) -> OnnxTensor:
    return padded(w, x, op.before, op.after, fill)


@form(ops.Extents)
def extents(w: Writer, op: ops.Extents) -> OnnxTensor:
    return w.cast(w.reshape(w.sizes(op.elements), op.shape), op.dtype)


def counting(w: Writer, count: Dim) -> OnnxTensor:
    return w.op("Range", 0, w.size(count), 1)


@form(ops.Iota)
def iota(w: Writer, op: ops.Iota) -> OnnxTensor:
    return counting(w, op.count)
