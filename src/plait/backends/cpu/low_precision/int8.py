"""int8 GEMMs with their zero points multiplied out, so that kernels see only the bytes.

    Σ (x - a)(w - b)  =  Σ x·w  -  a · Σ (w - b)  -  b · Σ x

The second term is a constant if `a` is, and joins the bias. The third is a GEMM with one column
of ones, which symmetric weights do without.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.backends.cpu.low_precision.ops import LowPrecision
from plait.backends.cpu.lowering.conv_layout import is_depthwise
from plait.backends.cpu.target import Target
from plait.ir import F32, I32, Array, Node, Value
from plait.ops import Builder
from plait.ops.integer import IntegerConv, IntegerProduct
from plait.passes.patterns import op, var
from plait.passes.rewrite import Rule, rule


def has_kernel(node: Node) -> bool:
    """Whether it is a GEMM with constant weights, whose zero points are alike in each sum."""
    if not isinstance(node.op, IntegerProduct):
        return False
    x, weights, x_zero, weight_zero = node.inputs
    if weights.data is None or weight_zero.data is None or not weights.data.size:
        return False
    if not isinstance(node.op, IntegerConv):
        return _is_level(x_zero, x, [-1]) and _is_level(weight_zero, weights, [-2])
    is_padded = any((sweep.before, sweep.after) != (0, 0) for sweep in node.op.conv.window)
    alike = range(0 if is_padded else 1, x.rank)
    return _is_level(x_zero, x, alike) and _is_level(weight_zero, weights, range(1, x.rank))


def _is_level(zero: Value, of: Value, axes: Sequence[int]) -> bool:
    shape = (1,) * (of.rank - zero.rank) + zero.shape
    return len(shape) == of.rank and all(shape[axis] == 1 for axis in axes)


def rules(target: Target) -> list[Rule]:
    @rule(op(IntegerProduct))
    def multiply_out(b: Builder, root: Value) -> Value | None:
        assert root.node
        return _multiplied_out(b, root.node, target) if has_kernel(root.node) else None

    return [multiply_out, average_bytes, maximum_of_bytes]


def _multiplied_out(b: Builder, node: Node, target: Target) -> Value:
    x, weights, x_zero, weight_zero = node.inputs
    assert weights.data is not None and weight_zero.data is not None
    conv = node.op.conv if isinstance(node.op, IntegerConv) else None
    centred = weights.data.astype(np.int16) - weight_zero.data
    fill = b.reshape(x_zero, ()) if x_zero.type.size == 1 else b.constant(0, x.dtype)

    def product(matrix: Array) -> Value:
        padding = [fill] if conv else []
        return b.apply(LowPrecision(conv or ops.MatMul()), x, b.constant(matrix), *padding)

    def summed(matrix: Array) -> Array:
        """Over the depth, and shaped to broadcast against the result."""
        if not conv:
            return np.asarray(matrix.sum(-2, I32, keepdims=True))
        sums = matrix.reshape(len(matrix), -1).sum(1, I32)
        return np.asarray(sums.reshape(-1, *[1] * len(conv.window)))

    zero = b.cast(x_zero, I32)
    if conv and is_depthwise(conv, weights.shape):
        total = product(centred)
    else:
        zero += np.iinfo(target.byte_type(x.dtype)).min - np.iinfo(x.dtype).min
        if centred.min() >= -128 and centred.max() < 128:
            total = product(centred.astype(np.int8))
        else:
            middle = 128 if weights.dtype.kind == "u" else 0
            total = product((weights.data.astype(np.int16) - middle).astype(np.int8))
            offsets = np.broadcast_to(weight_zero.data.astype(I32) - middle, centred.shape)
            ones = np.ones(centred.shape, np.int8)
            if conv and conv.groups > 1:
                excess = product(offsets.astype(np.int8))
            else:
                excess = product(ones[:1] if conv else ones[..., :1])
                each = summed(offsets) // summed(ones)
                excess *= b.constant(each.flat[0] if np.ptp(each) == 0 else each)
            total -= excess
    return total if zero.scalar == 0 else total + zero * b.constant(-summed(centred))


@rule(op(ops.AveragePool, op(ops.Cast, var("x")), name="pool"))
def average_bytes(b: Builder, root: Value, x: Value, pool: ops.AveragePool) -> Value | None:
    return b.apply(LowPrecision(pool), x) if x.dtype.char in "bB" and root.dtype == F32 else None


@rule(op(ops.Cast, op(ops.MaxPool, op(ops.Cast, var("x")), name="pool").named("wide")))
def maximum_of_bytes(b: Builder, x: Value, pool: ops.MaxPool, wide: Value) -> Value | None:
    return b.apply(pool, x) if x.dtype.char in "bB" and wide.dtype == F32 else None
