"""Rules that find the integer arithmetic in float ops between Dequantise and Quantise.

They are for backends that have int8 kernels. Others match such pairs themselves.
"""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.ir import F32, Array, Value
from plait.ops import Builder
from plait.ops.integer import IntegerConv, IntegerMatMul, IntegerProduct
from plait.ops.quantise import Dequantise, Quantise
from plait.passes.patterns import Pattern, const, op, scalar, var
from plait.passes.rewrite import rule

# Sums of more int8 products may not fit int32.
_DEEPEST = 2**31 // 255**2

x, scale, zero = var("x"), scalar("scale"), scalar("zero")
_activations = op(Dequantise, x, scale, zero)
_weights = op(Dequantise, const("weights"), const("weight_scale"), const("weight_zero"))


def _are_plain(x: Value, scale: Value, zero: Value) -> bool:
    """Whether they are int8 or uint8 on a rising grid, with parameters that add no axes."""
    assert scale.data is not None
    rises = scale.dtype == F32 and bool(np.all((scale.data > 2**-60) & (scale.data < 2**60)))
    return rises and zero.dtype.char in "bB" and max(scale.rank, zero.rank) <= x.rank


def _product(kind: type[ops.Primitive]) -> Pattern:
    return op(kind, _activations, _weights, name="product")


@rule(_product(ops.MatMul) | _product(ops.Conv))
def multiply_int8(
    b: Builder,
    product: ops.MatMul | ops.Conv,
    x: Value,
    scale: Value,
    zero: Value,
    weights: Value,
    weight_scale: Value,
    weight_zero: Value,
) -> Value | None:
    if not (_are_plain(x, scale, zero) and _are_plain(weights, weight_scale, weight_zero)):
        return None
    assert weights.data is not None
    factors, zeros = (_at_rank(each, weights.rank) for each in (weight_scale, weight_zero))
    is_conv = isinstance(product, ops.Conv)
    depth = list(range(1, weights.rank)) if is_conv else [-2]
    if any(each.shape[axis] != 1 for each in (factors, zeros) for axis in depth):
        return None
    if np.prod([weights.data.shape[axis] for axis in depth]) > _DEEPEST:
        return None
    exact = IntegerConv(product) if isinstance(product, ops.Conv) else IntegerMatMul()
    total = b.apply(exact, x, weights, b.reshape(zero, ()), weight_zero)
    factors = factors.swapaxes(0, 1) if is_conv else factors
    return b.cast(total, F32) * b.constant(factors * scale.scalar)


def _at_rank(constant: Value, rank: int) -> Array:
    assert constant.data is not None
    return constant.data.reshape((1,) * (rank - constant.rank) + constant.data.shape)


@rule(op(ops.Transpose, _weights, name="swap"))
def transpose_weights(
    b: Builder, swap: ops.Transpose, weights: Value, weight_scale: Value, weight_zero: Value
) -> Value:
    parts = (_at_rank(each, len(swap.order)) for each in (weights, weight_scale, weight_zero))
    return b.apply(Dequantise(), *(b.constant(part.transpose(swap.order)) for part in parts))


def _move(kind: type[ops.Primitive]) -> Pattern:
    return op(kind, _activations, name="move")


@rule(_move(ops.Reshape) | _move(ops.Transpose) | _move(ops.Slice) | _move(ops.MaxPool))
def move_int8(b: Builder, move: ops.Primitive, x: Value, scale: Value, zero: Value) -> Value | None:
    if not _are_plain(x, scale, zero) or (isinstance(move, ops.MaxPool) and _may_be_empty(move)):
        return None
    return b.apply(Dequantise(), b.apply(move, x), b.reshape(scale, ()), b.reshape(zero, ()))


def _may_be_empty(pool: ops.Pool) -> bool:
    """Whether a window may see only padding, whose maximum no byte stands for."""
    pads = ((s, pad) for s in pool.window for pad in (s.before, s.after))
    return not all(isinstance(pad, int) and pad < s.size and s.dilation == 1 for s, pad in pads)


@rule(op(ops.AveragePool, _activations, name="pool"))
def average_int8(
    b: Builder, pool: ops.AveragePool, x: Value, scale: Value, zero: Value
) -> Value | None:
    if not _are_plain(x, scale, zero):
        return None
    return (b.apply(pool, b.cast(x, F32)) - b.cast(zero, F32)) * scale


@rule(op(Quantise, op(Dequantise, x, scale, zero), scale, zero, name="quantise"))
def drop_round_trip(
    b: Builder, x: Value, scale: Value, zero: Value, quantise: Quantise
) -> Value | None:
    return x if _are_plain(x, scale, zero) and quantise.precision == F32 else None


@rule(op(Quantise, op(ops.Concat).named("x"), scale, zero, name="quantise"), exclusive=True)
def quantise_parts(
    b: Builder, x: Value, scale: Value, zero: Value, quantise: Quantise
) -> Value | None:
    assert x.node
    if not _are_plain(x, scale, zero):
        return None
    return b.apply(x.node.op, *(b.apply(quantise, part, scale, zero) for part in x.node.inputs))


_sums = op(ops.Cast, op(IntegerProduct)).named("sums") * const("factors")
_biased = _sums + const("bias") | _sums


def _limited(kind: type[ops.Elementwise], of: Pattern, limit: str) -> Pattern:
    return op(kind, of, scalar(limit)) | of


_activated = _limited(ops.Min, _limited(ops.Max, _biased, "low"), "high")


@rule(op(Quantise, _activated, scale, zero, name="quantise"), exclusive=True)
def requantise_by_one_factor(
    b: Builder,
    sums: Value,
    factors: Value,
    bias: Value | None,
    low: Value | None,
    high: Value | None,
    scale: Value,
    zero: Value,
    quantise: Quantise,
) -> Value | None:
    """As QLinearConv defines it, which spares the epilogue a division."""
    if scale.scalar == 1 or not _are_plain(sums, scale, zero) or sums.dtype != F32:
        return None
    if quantise.precision != F32:
        return None
    y = sums * (factors / scale)
    y = y + bias / scale if bias else y
    y = b.maximum(y, low / scale) if low else y
    y = b.minimum(y, high / scale) if high else y
    return b.apply(quantise, y, b.constant(1, F32), zero)


# These need the weights as they are stored, so they run before any is turned into floats.
PRODUCTS = (multiply_int8, transpose_weights, move_int8, average_int8, drop_round_trip)
EPILOGUES = (requantise_by_one_factor, quantise_parts, drop_round_trip)
