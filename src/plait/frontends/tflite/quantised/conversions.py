"""Between floats and quantised integers, and from one quantisation to another."""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.fused import clamped
from plait.frontends.tflite.operators.indexing import embedding_lookup
from plait.frontends.tflite.quantised.coding import (
    ACTIVATIONS,
    WEIGHTS,
    Coding,
    Weights,
    checked,
    codings,
    followed_by,
)
from plait.frontends.tflite.quantised.fixed_point import compact, plus, rounded
from plait.frontends.tflite.registry import hybrid, quantised
from plait.ir import F32, I32, Array, Value
from plait.ops import Builder
from plait.support.errors import ModelError, UnsupportedError

_WIDE = (*ACTIVATIONS, "int32")


def _per_channel(b: Builder, vector: Array, x: Value, axis: int) -> Array:
    if vector.size == 1:
        return vector.reshape(())
    axis = b.need.axis(axis, x.rank)
    b.need.equal(vector.size, x.shape[axis], "expected {} channels, one for each scale, found {}")
    return followed_by(vector, x.rank - axis - 1)


@quantised("DEQUANTIZE")
def dequantize(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    given = checked(op.tensor(0), (*WEIGHTS, "uint4", "int16"))
    scales, zeros = (_per_channel(b, v, x, given.axis) for v in (given.scales, given.zero_points))
    if x.data is not None:
        return b.constant((x.data.astype(F32) - zeros.astype(F32)) * scales)
    return b.cast(plus(b, b.cast(x, I32), -zeros), F32) * compact(b, scales, F32)


@quantised("QUANTIZE")
def quantize(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    if x.dtype != F32:
        old, new = Coding.of(op.tensor(0), _WIDE), Coding.of(op.result(), _WIDE)
        return _requantised(b, x, old, new)
    given, dtype = checked(op.result(), ACTIVATIONS), op.result().dtype
    if not given.is_per_channel:
        new = Coding.of(op.result())
        return new.rounded(b, x / float(new.scale))
    b.need.that(bool(given.scales.all()), "expected positive scales for its output, found a zero")
    scales, zeros = (_per_channel(b, v, x, given.axis) for v in (given.scales, given.zero_points))
    limits = np.iinfo(dtype)
    span = limits.max - limits.min
    steps = rounded(b, x / b.constant(scales), -span, span)
    return b.cast(clamped(b, plus(b, steps, zeros), limits.min, limits.max), dtype)


def _requantised(b: Builder, x: Value, old: Coding, new: Coding) -> Value:
    if old == new:
        return x
    if old.scale == new.scale:
        return new.stored(b, old.steps(b, x))
    return new.rescaled(b, old.steps(b, x), old.multiplier_to(new), huge=old.dtype == I32)


@quantised("CONCATENATION")
def concatenation(op: Operation) -> Value:
    b, parts, wanted = op.b, op.inputs, op.result().quantisation
    if op.options.fused_activation_function:
        raise UnsupportedError("a fused activation is not supported on quantised tensors")
    found = (op.tensor(index).quantisation for index in range(len(parts)))
    if not (wanted and all(map(wanted.agrees_with, found))):
        *olds, new = codings(op, len(parts))
        parts = [_matched(b, x, old, new) for x, old in zip(parts, olds, strict=True)]
    return b.apply(ops.Concat(b.need.axis(op.options.axis, parts[0].rank)), *parts)


def _matched(b: Builder, x: Value, old: Coding, new: Coding) -> Value:
    """Unlike QUANTIZE, a concatenation rescales in float32."""
    if old == new:
        return x
    ratio = old.scale * (1 / new.scale)
    b.need.that(bool(np.isfinite(ratio)), "the ratio of its scales is not finite")
    return new.rounded(b, b.cast(x, F32) * float(ratio) - float(old.zero * ratio))


def symmetric_weights(op: Operation, index: int, axis: int) -> Weights:
    """Those under float activations. Old files declare them as uint8, but hold int8."""
    tensor = op.tensor(index)
    weights = Weights.of(tensor, axis)
    if weights.zeros.any():
        raise UnsupportedError(f"{tensor.name!r} must have zero points of 0 under floats")
    return Weights(np.dtype(np.int8), weights.scales, np.zeros(1, np.int64))


@hybrid("EMBEDDING_LOOKUP")
def hybrid_embedding_lookup(op: Operation) -> Value:
    b, weights, rows = op.b, symmetric_weights(op, 1, 0), embedding_lookup(op)
    factors = compact(b, weights.scales, F32)
    if factors.rank:
        places = op.input(0)
        factors = b.apply(ops.Gather(0), factors, places)
        factors = b.reshape(factors, (*places.shape, *[1] * (rows.rank - places.rank)))
    return b.cast(b.cast(rows, weights.dtype), F32) * factors


@quantised("EMBEDDING_LOOKUP")
def stored_embedding_lookup(op: Operation) -> Value:
    if op.tensor(1).element != op.result().element:
        raise ModelError(f"a table of {op.tensor(1).element} gives no {op.result().element}")
    return embedding_lookup(op)
