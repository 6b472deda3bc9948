"""Products in 16 bits: those that the model has in them, and those that `precision` asks for.

They read and write 16 bits, and sum in float32. All between them computes in float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from plait import ops
from plait.backends.cuda.kernels.library import HIDDEN
from plait.backends.cuda.ops import FusedAttention
from plait.ir import F32, DType, Op, Shape, Value, dims, elements
from plait.ops import Builder
from plait.ops.conversion import Widen, widened
from plait.ops.window import Filtering
from plait.passes.patterns import op, var
from plait.passes.rewrite import Rule, rule

_HALVES: dict[str, DType] = {"f16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
_WIDEST_HEAD = 256

x = var("x")
product = (op(ops.MatMul) | op(Filtering) | op(ops.Attention)).named("y")


def rules(precision: str) -> Sequence[Rule]:
    @rule(product)
    def round_operands(b: Builder, y: Value) -> Value | None:
        assert y.node
        # An outer product turns positions into angles, which need all their bits.
        is_outer = isinstance(y.op, ops.MatMul) and y.node.inputs[0].shape[-1] == 1
        narrow = None if is_outer or y.dtype != F32 else _in_halves(b, y, _HALVES[precision])
        return narrow and widened(b, narrow)

    return (keep_own_halves, round_operands) if precision in _HALVES else (keep_own_halves,)


@rule(op(ops.Cast, product), exclusive=True)
def keep_own_halves(b: Builder, root: Value, y: Value) -> Value | None:
    assert y.node
    count = 3 if isinstance(y.op, ops.Attention) else 2
    is_own = elements.is_half(root.dtype) and y.dtype == F32
    if is_own and all(_fits(operand, root.dtype) for operand in y.node.inputs[:count]):
        return _in_halves(b, y, root.dtype)
    return None


def _fits(value: Value, half: DType) -> bool:
    if value.data is None:
        return value.op == Widen(half)
    with np.errstate(over="ignore"):
        return np.array_equal(value.data.astype(half).astype(F32), value.data)


def _in_halves(b: Builder, y: Value, half: DType) -> Value | None:
    assert y.node
    kind, inputs = y.node.op, y.node.inputs
    if isinstance(kind, ops.Attention):
        return _fused_attention(b, kind, y.shape, half, *inputs)
    return b.apply(kind, *(b.cast(operand, half) for operand in inputs))


def _fused_attention(
    b: Builder, kind: ops.Attention, shape: Shape, half: DType, *inputs: Value
) -> Value | None:
    q, k, v, *masks = inputs
    widths = q.shape[-1], v.shape[-1]
    if not all(isinstance(n, int) and 0 < n <= _WIDEST_HEAD and n % 8 == 0 for n in widths):
        return None
    # Only so low a fill hides a score as well by being added to it as by replacing it.
    if not kind.fill <= HIDDEN and any(mask.dtype.kind == "b" for mask in masks):
        return None
    leading, queries, keys = shape[:-2], shape[-2], k.shape[-2]
    if q.shape[-2] != queries or any(mask.shape[-1:] not in ((), (1,), (keys,)) for mask in masks):
        return None

    def as_heads(value: Value) -> Value:
        if len(leading) > 2:
            value = b.apply(ops.Expand((*leading[:-1], 1, 1, 1)), value)
            return b.reshape(value, (dims.product(leading[:-1]), *value.shape[-3:]))
        return b.reshape(value, (1,) * (4 - value.rank) + value.shape)

    whole = ops.Expand((*leading, 1, 1))
    operands = [as_heads(b.apply(whole, b.cast(each, half))) for each in (q, k, v)]
    if masks:
        bias = b.apply(ops.Expand((1, keys)), b.constant(0, F32))
        for mask in masks:
            bias = b.where(mask, bias, kind.fill) if mask.dtype.kind == "b" else b.add(bias, mask)
        peaks = b.apply(ops.ReduceMax((bias.rank - 1,)), bias)
        is_hidden = b.elementwise(ops.Equal(), peaks, -math.inf)
        shifted = b.cast(b.where(is_hidden, 0, b.sub(bias, peaks)), half)
        operands += as_heads(shifted), as_heads(peaks)
    return b.reshape(b.apply(FusedAttention(kind.scale, kind.zero_nan), *operands), shape)


@rule(op(ops.Cast, op(ops.Reshape, x, name="view") | op(ops.Transpose, x, name="view")))
def round_before_view(b: Builder, root: Value, x: Value, view: Op) -> Value | None:
    """There it joins the kernel that makes x."""
    return b.apply(view, b.cast(x, root.dtype)) if elements.is_half(root.dtype) else None


@rule(op(ops.Movement, op(Widen, x), name="view"))
def widen_after_view(b: Builder, x: Value, view: Op) -> Value:
    """There it meets the cast of the next product."""
    return widened(b, b.apply(view, x))


@rule(x + var("branch"))
def skip_in_halves(b: Builder, x: Value, branch: Value) -> Value | None:
    """A skip connection reads what its branch has read, so that no float32 copy is written."""
    if x.dtype != F32 or not x.node or x.shape != branch.shape:
        return None
    for rounded in (b.existing(ops.Cast(half), x) for half in _HALVES.values()):
        if rounded and branch.depends_on(rounded):
            return b.add(widened(b, rounded), branch)
    return None


ACROSS_VIEWS = (round_before_view, widen_after_view)
