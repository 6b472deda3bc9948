"""Rules that fold constants and remove needless work. None changes a bit of any result."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from plait import ops
from plait.ir import BOOL, Op, Shape, Value, dims, elements
from plait.ops import Builder
from plait.ops.builder import is_known
from plait.ops.integer import IntegerConv
from plait.ops.quantise import Dequantise
from plait.passes import widen
from plait.passes.patterns import const, op, scalar, var
from plait.passes.rewrite import rule
from plait.support.limits import MAX_FOLDED_FROM_FEW, MAX_FOLDED_FROM_PARTS

x = var("x")


def _has_known_inputs(value: Value) -> bool:
    return value.node is not None and all(map(is_known, value.node.inputs))


@rule(op(Op).where(_has_known_inputs))
def fold_constants(b: Builder, root: Value) -> Value | None:
    assert root.node
    inputs = root.node.inputs
    sizes = [value.data.size for value in inputs if value.data is not None]
    if isinstance(root.op, ops.Composite) and len(sizes) == len(inputs):
        # One on float16 is widened first, or each of its steps would round and might overflow.
        waits = isinstance(root.op, Dequantise) or any(elements.is_half(v.dtype) for v in inputs)
        return None if waits else root.op.decompose(b, *inputs)
    limit = max(MAX_FOLDED_FROM_FEW, min(sum(sizes), MAX_FOLDED_FROM_PARTS), *sizes)
    return b.fold(root.node.op, inputs, root.type, limit)


@rule(op(Dequantise, name="kind"))
def dequantise_weights(b: Builder, root: Value, kind: Dequantise) -> Value | None:
    assert root.node
    known = all(value.data is not None for value in root.node.inputs)
    return kind.decompose(b, *root.node.inputs) if known else None


@rule(op(ops.Expand, x) | op(ops.Concat, x) | op(ops.Pad, x, var("fill")) | op(ops.Cast, x))
def drop_idle_op(b: Builder, x: Value) -> Value:
    # These do nothing when they keep the type, and otherwise the engine declines.
    return x


@rule(op(ops.Slice, x, name="cut"))
def drop_whole_slice(b: Builder, x: Value, cut: ops.Slice) -> Value | None:
    return x if cut.start == 0 and cut.step == 1 else None


@rule(x * 1 | x / 1 | op(ops.Or, x, False))
def drop_neutral_operand(b: Builder, x: Value) -> Value:
    return x


@rule(op(ops.And, x, True))
def drop_true_operand(b: Builder, x: Value) -> Value | None:
    return x if x.dtype == BOOL else None


@rule(op(ops.Cast, op(ops.Cast, x).named("middle")))
def skip_widening_cast(b: Builder, root: Value, x: Value, middle: Value) -> Value | None:
    if elements.is_narrow(x.dtype) or elements.is_narrow(middle.dtype):
        return None
    # NumPy calls int64 to float64 safe, though it rounds: hence the test of the kinds.
    lossless = x.dtype.kind in ("b", middle.dtype.kind) and np.can_cast(x.dtype, middle.dtype)
    return b.cast(x, root.dtype) if lossless else None


@rule(op(ops.Pow, x, 2))
def square(b: Builder, x: Value) -> Value:
    return x * x


@rule(x + const("first") + const("second"), exclusive=True)
def merge_integer_offsets(b: Builder, x: Value, first: Value, second: Value) -> Value | None:
    largest = max(dims.known([first.type.size, second.type.size]))
    (size,) = dims.known([dims.product(b.need.broadcast(first.shape, second.shape))])
    return x + (first + second) if x.dtype.kind in "iu" and size <= largest else None


@rule(op(ops.Reshape, op(ops.Reshape, x) | x))
def merge_reshapes(b: Builder, root: Value, x: Value) -> Value:
    return b.reshape(x, root.shape)


@rule(op(ops.Transpose, op(ops.Transpose, x, name="inner"), name="outer"))
def merge_transposes(b: Builder, x: Value, inner: ops.Transpose, outer: ops.Transpose) -> Value:
    return b.transpose(x, (inner.order[axis] for axis in outer.order))


@rule(op(ops.Reshape, op(ops.Transpose, op(ops.Reshape, x).named("merged"), name="swap")))
def transpose_unmerged(
    b: Builder, root: Value, x: Value, merged: Value, swap: ops.Transpose
) -> Value | None:
    """PyTorch merges a key's batch and head axes, transposes it, and splits them again."""
    groups = _merged_axes(x.shape, merged.shape)
    if groups is None:
        return None
    return b.reshape(b.transpose(x, (axis for i in swap.order for axis in groups[i])), root.shape)


def _merged_axes(fine: Shape, coarse: Shape) -> list[range] | None:
    """For each axis of `coarse`, the run of axes of `fine` that it merges."""
    groups, start = [], 0
    for size in coarse:
        ends = range(start + 1, len(fine) + 1)
        end = next((end for end in ends if dims.product(fine[start:end]) == size), None)
        if end is None:
            return None
        groups.append(range(start, end))
        start = end
    return groups if start == len(fine) else None


_product = op(ops.MatMul, x, var("matrix"))


@rule(op(ops.Reshape, _product + var("bias") | _product), exclusive=True)
def unmerge_product_rows(
    b: Builder, root: Value, x: Value, matrix: Value, bias: Value | None
) -> Value | None:
    """Gemm takes only matrices. The reshape after it would keep what follows from its epilogue."""
    if x.rank != 2 or matrix.rank != 2 or root.rank < 3 or root.shape[-1] != matrix.shape[-1]:
        return None
    if not isinstance(root.shape[-1], int) or root.shape[-1] == 0:
        return None
    if bias and bias.shape not in ((), (1,), root.shape[-1:]):
        return None
    product = b.reshape(x, (*root.shape[:-1], x.shape[-1])) @ matrix
    return product + bias if bias else product


@rule(op(ops.Gather, x, const("index"), name="gather"))
def gather_as_slice(
    b: Builder, root: Value, x: Value, index: Value, gather: ops.Gather
) -> Value | None:
    """Taking one known position needs no copy."""
    if index.scalar is None:
        return None
    position, size = int(index.scalar), x.shape[gather.axis]
    complaint = f"index {position} is out of range for an axis of size {{1}}"
    b.need.at_most(position + 1 if position >= 0 else -position, size, complaint)
    start = position if position >= 0 else size + position
    return b.reshape(b.apply(ops.Slice(gather.axis, start, 1), x), root.shape)


@rule(op(ops.Conv, op(ops.Pad, x, 0, name="pad"), var("filters"), name="conv"))
def pad_into_conv(
    b: Builder, x: Value, filters: Value, pad: ops.Pad, conv: ops.Conv
) -> Value | None:
    padded = _with_padding(conv, pad)
    return b.apply(padded, x, filters) if padded else None


_padded_bytes = op(ops.Pad, x, scalar("fill"), name="pad")


@rule(op(IntegerConv, _padded_bytes, var("filters"), scalar("zero"), var("zeros"), name="product"))
def pad_into_integer_conv(
    b: Builder,
    x: Value,
    fill: Value,
    pad: ops.Pad,
    filters: Value,
    zero: Value,
    zeros: Value,
    product: IntegerConv,
) -> Value | None:
    padded = _with_padding(product.conv, pad) if fill.scalar == zero.scalar else None
    return b.apply(IntegerConv(padded), x, filters, zero, zeros) if padded else None


def _with_padding(conv: ops.Conv, pad: ops.Pad) -> ops.Conv | None:
    if pad.before[:2] + pad.after[:2] != (0, 0, 0, 0):
        return None
    window = tuple(
        replace(sweep, before=sweep.before + before, after=sweep.after + after)
        for sweep, before, after in zip(conv.window, pad.before[2:], pad.after[2:], strict=True)
    )
    return replace(conv, window=window)


KEEPING_QUANTISED_WEIGHTS = (
    fold_constants,
    drop_idle_op,
    drop_whole_slice,
    drop_neutral_operand,
    drop_true_operand,
    skip_widening_cast,
    square,
    merge_integer_offsets,
    merge_reshapes,
    merge_transposes,
    transpose_unmerged,
    unmerge_product_rows,
    gather_as_slice,
    pad_into_conv,
    pad_into_integer_conv,
    *widen.RULES,
)
RULES = (dequantise_weights, *KEEPING_QUANTISED_WEIGHTS)
