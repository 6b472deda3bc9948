"""Quantised weights under float activations.

The activations are quantised at each call, row by row, and the products are those of integers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators import recurrent
from plait.frontends.tflite.operators.fused import biased, squashed
from plait.frontends.tflite.operators.products import batch_operands, dense_operands
from plait.frontends.tflite.operators.windows import convolution_of, finished
from plait.frontends.tflite.quantised.coding import followed_by
from plait.frontends.tflite.quantised.conversions import symmetric_weights
from plait.frontends.tflite.quantised.fixed_point import compact, rounded
from plait.frontends.tflite.quantised.sums import Phases
from plait.frontends.tflite.registry import hybrid
from plait.ir import F32, F64, Array, Value
from plait.ops import Builder
from plait.ops.integer import IntegerConv, IntegerMatMul

_INT8 = np.dtype(np.int8)


class Measured(NamedTuple):
    """Floats as int8, with the scales and the zero points that their own ranges gave."""

    x: Value
    scales: Value
    zeros: Value


def _measured(b: Builder, x: Value, axes: tuple[int, ...], *, asymmetric: bool) -> Measured:
    b.need.that(x.dtype == F32, f"expected float32 under quantised weights, found {x.dtype}")
    return _asymmetric(b, x, axes) if asymmetric else _symmetric(b, x, axes)


def _unless_zero(b: Builder, span: Value, instead: float) -> Value:
    return b.where(b.elementwise(ops.Equal(), span, 0), instead, span)


def _symmetric(b: Builder, x: Value, axes: tuple[int, ...]) -> Measured:
    largest = _unless_zero(b, b.apply(ops.ReduceMax(axes), b.apply(ops.Abs(), x)), 127)
    steps = rounded(b, x * (127 / largest), -127, 127)
    return Measured(b.cast(steps, _INT8), largest / 127, b.constant(0, _INT8))


def _asymmetric(b: Builder, x: Value, axes: tuple[int, ...]) -> Measured:
    low = b.cast(b.minimum(b.apply(ops.ReduceMin(axes), x), 0), F64)
    high = b.cast(b.maximum(b.apply(ops.ReduceMax(axes), x), 0), F64)
    step = _unless_zero(b, high - low, 255) / 255
    below, above = low / step, high / step
    # The two ends give the same zero point but for roundings, and the nearer one decides ties.
    from_below = 128 - below < above + 127
    zeros = rounded(b, b.where(from_below, -128 - below, 127 - above), -128, 127)
    scales = b.cast(step, F32)
    steps = rounded(b, x * (1 / scales) + b.cast(zeros, F32), -128, 127)
    return Measured(b.cast(steps, _INT8), scales, b.cast(zeros, _INT8))


def _product(op: Operation, b: Builder, x: Value, matrix: Value, scales: Array) -> Value:
    rows = _measured(b, x, (x.rank - 1,), asymmetric=bool(op.options.asymmetric_quantize_inputs))
    matrix, zero = op.b.cast(matrix, _INT8), b.constant(0, _INT8)
    total = b.cast(b.apply(IntegerMatMul(), rows.x, matrix, rows.zeros, zero), F32)
    return total * (rows.scales * compact(b, scales, F32))


@hybrid("FULLY_CONNECTED")
def fully_connected(op: Operation) -> Value:
    b, (x, matrix, shape) = op.b, dense_operands(op)
    y = biased(b, _product(op, b, x, matrix, symmetric_weights(op, 1, 0).scales), op.optional(2))
    return b.reshape(squashed(op, b, y), shape)


@hybrid("BATCH_MATMUL")
def batch_matmul(op: Operation) -> Value:
    x, matrix = batch_operands(op)
    columns = matrix.rank - (2 if op.options.adj_y else 1)
    return _product(op, op.b, x, matrix, symmetric_weights(op, 1, columns).scales)


def _convolved(
    b: Builder, conv: IntegerConv, x: Value, filters: Value, scales: Array, *, asymmetric: bool
) -> Value:
    images = _measured(b, x, (1, 2, 3), asymmetric=asymmetric)
    filters, zero = b.cast(filters, _INT8), b.constant(0, _INT8)
    total = b.cast(b.apply(conv, images.x, filters, images.zeros, zero), F32)
    factors = compact(b, followed_by(scales, 2), F32)
    if asymmetric:
        return total * factors * images.scales
    return total * (images.scales * factors)


@hybrid("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(op: Operation) -> Value:
    (x, filters, window, groups), ordinary = convolution_of(op), op.type == "CONV_2D"
    scales = symmetric_weights(op, 1, 0 if ordinary else 3).scales
    symmetric = ordinary and groups == 1 and (scales == scales[0]).all()
    conv = IntegerConv(ops.Conv(window, groups))
    y = _convolved(op.b, conv, x, filters, scales, asymmetric=not symmetric)
    return finished(op, y, op.optional(2))


@hybrid("TRANSPOSE_CONV")
def transposed_convolution(op: Operation) -> Value:
    b, weights = op.b, symmetric_weights(op, 1, 0)
    phases = Phases.of(op, weights)
    scales = np.tile(weights.scales, phases.number if weights.scales.size > 1 else 1)
    y = _convolved(b, phases.op, phases.x, phases.filters, scales, asymmetric=True)
    return phases.interleaved(b, finished(op, y, phases.repeated(b, op.optional(3))))


def _recurrent_product(op: Operation, b: Builder, x: Value, indices: Sequence[int]) -> Value:
    parts = [op.input(index, 2) for index in indices]
    scales = [
        np.broadcast_to(symmetric_weights(op, index, 0).scales, op.tensor(index).shape[0])
        for index in indices
    ]
    matrix = op.b.transpose_matrices(op.b.apply(ops.Concat(0), *parts))
    return _product(op, b, x, matrix, np.concatenate(scales))


def _with_float_vectors(op: Operation) -> Operation:
    """Weights that enter no matrix product, such as peepholes, are used as floats."""
    values = list(op.values)
    for index, value in enumerate(values):
        outside = value and (value.rank == 1 or (op.type, index) == ("SVDF", 2))
        if value and outside and op.tensor(index).quantisation:
            scales = symmetric_weights(op, index, 0).scales
            steps = op.b.cast(op.b.cast(value, _INT8), F32)
            values[index] = steps * compact(op.b, followed_by(scales, value.rank - 1), F32)
    return replace(op, values=values)


def _recurrent(
    layer: Callable[[Operation, recurrent.Product], Value | list[Value]], *types: str
) -> None:
    hybrid(*types)(lambda op: layer(_with_float_vectors(op), _recurrent_product))


_recurrent(recurrent.rnn, "RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
_recurrent(recurrent.bidirectional_rnn, "BIDIRECTIONAL_SEQUENCE_RNN")
_recurrent(recurrent.lstm, "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
_recurrent(recurrent.bidirectional_lstm, "BIDIRECTIONAL_SEQUENCE_LSTM")
_recurrent(recurrent.svdf, "SVDF")
