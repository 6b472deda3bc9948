"""Convolutions and matrix products of quantised tensors."""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.frontends.common.movement import to_nhwc
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.fused import activation_range, biased
from plait.frontends.tflite.operators.products import batch_operands, dense_operands
from plait.frontends.tflite.operators.windows import convolution_of
from plait.frontends.tflite.quantised.coding import INT8_TYPES, Coding, Weights, followed_by
from plait.frontends.tflite.quantised.fixed_point import Multiplier, scaled_long, scaled_once
from plait.frontends.tflite.quantised.sums import Phases, summed
from plait.frontends.tflite.registry import quantised
from plait.ir import F64, I32, I64, Array, Value
from plait.ops.integer import IntegerConv, IntegerMatMul
from plait.support.errors import ModelError, UnsupportedError

# Channels that training has all but killed have tiny scales, and so biases beyond this.
_HUGE_BIAS = 2**29


def _filters(op: Operation, axis: int, source: Coding) -> Weights:
    weights = Weights.of(op.tensor(1), axis)
    if (weights.dtype.kind, source.dtype.kind) not in (("i", "i"), ("u", "u")):
        raise UnsupportedError(f"weights of {weights.dtype} do not go with {source.dtype}")
    # The kernels for signed convolutions, and those for scales by channel, would ignore them.
    may_shift = weights.scales.size == 1 and (source.dtype.kind == "u" or "CONV" not in op.type)
    if weights.zeros.any() and not may_shift:
        raise UnsupportedError("its weights must have zero points of 0")
    return weights


def _ratios(op: Operation, source: Coding, weights: Weights) -> Array:
    """What turns sums into steps of the result."""
    of_sums = float(source.scale) * weights.scales.astype(F64)
    return np.asarray(of_sums / float(Coding.of(op.result()).scale))


def _with_bias(op: Operation, total: Value, bias: Value | None, axis: int) -> Value:
    """Sums of int16 are cut to int32 if the bias has that type."""
    if bias is None:
        return total
    if bias.dtype not in (I32, total.dtype):
        raise ModelError(f"expected a bias of {total.dtype}, found {bias.dtype}")
    return biased(op.b, op.b.cast(total, bias.dtype), bias, axis)


def _finished(op: Operation, total: Value, bias: Value | None, ratios: Array) -> Value:
    """A convolution's sums as its result, whose channels come last."""
    b, result, within = op.b, Coding.of(op.result()), activation_range(op)
    total, by = _with_bias(op, total, bias, 1), Multiplier.of(followed_by(ratios, 2))
    if total.dtype == I64:
        return to_nhwc(b, result.stored(b, scaled_long(b, total, by), within))
    known = np.zeros(1) if bias is None else bias.data
    huge = known is None or np.abs(known.astype(I64)).max(initial=0) > _HUGE_BIAS
    return to_nhwc(b, result.rescaled(b, total, by, within, huge=bool(huge)))


@quantised("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(op: Operation) -> Value:
    b, (x, filters, window, groups), source = op.b, convolution_of(op), Coding.of(op.tensor(0))
    weights = _filters(op, 0 if op.type == "CONV_2D" else 3, source)
    conv, zeros = IntegerConv(ops.Conv(window, groups)), weights.zero_points(b, 3)
    total = summed(b, conv, x, filters, source.zero_point(b), zeros)
    return _finished(op, total, op.optional(2), _ratios(op, source, weights))


@quantised("TRANSPOSE_CONV")
def transposed_convolution(op: Operation) -> Value:
    b, source = op.b, Coding.of(op.tensor(2))
    weights = _filters(op, 0, source)
    phases = Phases.of(op, weights)
    total = summed(b, phases.op, phases.x, phases.filters, source.zero_point(b), phases.zeros)
    ratios = _ratios(op, source, weights)
    ratios = np.tile(ratios, phases.number if ratios.size > 1 else 1)
    return phases.interleaved(b, _finished(op, total, phases.repeated(b, op.optional(3)), ratios))


@quantised("FULLY_CONNECTED")
def fully_connected(op: Operation) -> Value:
    """Its reference kernel rounds once, where a convolution's rounds twice."""
    b, (x, matrix, shape), source = op.b, dense_operands(op), Coding.of(op.tensor(0))
    weights, result, within = _filters(op, 0, source), Coding.of(op.result()), activation_range(op)
    total = summed(b, IntegerMatMul(), x, matrix, source.zero_point(b), weights.zero_points(b, 0))
    total = _with_bias(op, total, op.optional(2), -1)
    ratios = _ratios(op, source, weights)
    by = Multiplier.of(ratios)
    if total.dtype == I64:
        return b.reshape(result.rounded(b, b.cast(total, F64) * b.constant(ratios), within), shape)
    steps = scaled_once(b, total, by, signed=result.goes_negative(within))
    return b.reshape(result.stored(b, steps, within), shape)


@quantised("BATCH_MATMUL")
def batch_matmul(op: Operation) -> Value:
    b, (x, y) = op.b, batch_operands(op)
    left, right = Coding.of(op.tensor(0), INT8_TYPES), Coding.of(op.tensor(1), INT8_TYPES)
    total = b.apply(IntegerMatMul(), x, y, left.zero_point(b), right.zero_point(b))
    if op.result().element == "int32":
        if left.zero or right.zero:
            raise UnsupportedError("a product in int32 needs zero points of 0")
        return total
    result = Coding.of(op.result())
    return result.rescaled(b, total, left.multiplier_to(result, right.scale))
