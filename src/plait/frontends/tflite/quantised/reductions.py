"""Sums, means, and the operators that normalise along an axis.

Sums are exact, and what follows them is correctly rounded, so every machine gives the same result.
"""

from __future__ import annotations

import math

import numpy as np

from plait import ops
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.fused import activation_range
from plait.frontends.tflite.operators.reductions import reduced, reduced_axes
from plait.frontends.tflite.quantised import interpolated
from plait.frontends.tflite.quantised.coding import INT8_TYPES, Coding, codings, looked_up
from plait.frontends.tflite.quantised.fixed_point import Multiplier, nearest
from plait.frontends.tflite.registry import quantised
from plait.ir import F32, F64, I32, I64, Value, dims

_EXP_BITS = 30


@quantised("SUM", "MEAN")
def total(op: Operation) -> Value:
    b, x, (source, result) = op.b, op.input(0), codings(op, 1)
    count = dims.product(x.shape[axis] for axis in reduced_axes(op))
    divisor = dims.maximum(count, 1) if op.type == "MEAN" else 1
    ratio = float(source.scale) / float(result.scale)
    if not isinstance(count, int) or count * (source.highest - source.lowest) > 2**30:
        sums = b.cast(reduced(op, ops.ReduceSum, b.cast(source.steps(b, x), I64)), F64)
        return result.rounded(b, sums * ratio / b.cast(b.extents(divisor), F64))
    sums = reduced(op, ops.ReduceSum, b.cast(x, I32)) - count * source.zero
    by, (whole,) = Multiplier.of(ratio), dims.known([divisor])
    # The division joins the multiplier, whose fraction is cut and not rounded.
    bits = min(whole.bit_length() - 1, 31 + int(by.exponent))
    return result.rescaled(b, sums, Multiplier((by.fraction << bits) // whole, by.exponent - bits))


def _exponentials(op: Operation, beta: float) -> tuple[Value, Value, Value]:
    """Steps below the largest of a row, their exponentials in fixed point, and the sum of those."""
    b, source = op.b, Coding.of(op.tensor(0), INT8_TYPES)
    axes = (b.need.axis(-1, op.input(0).rank),)
    largest = b.cast(b.apply(ops.ReduceMax(axes), op.input(0)), I32)
    gaps = largest - b.cast(op.input(0), I32)
    table = nearest(np.exp(-np.arange(256) * beta * float(source.scale)) * 2**_EXP_BITS)
    terms = looked_up(b, table.astype(I32), gaps, 0)
    return gaps, terms, b.apply(ops.ReduceSum(axes), b.cast(terms, I64))


@quantised("SOFTMAX")
def softmax(op: Operation) -> Value:
    op.b.need.that(0 <= op.options.beta < math.inf, f"its beta is {op.options.beta}")
    if op.tensor(0).element == "int16":
        return interpolated.softmax(op)
    b, result, (_, terms, sums) = op.b, Coding.of(op.result()), _exponentials(op, op.options.beta)
    factors = 1 / float(result.scale) / b.cast(sums, F32)
    return result.rounded(b, b.cast(terms, F32) * factors, (0, math.inf))


@quantised("LOG_SOFTMAX")
def log_softmax(op: Operation) -> Value:
    b, (source, result), (gaps, _, sums) = op.b, codings(op, 1, INT8_TYPES), _exponentials(op, 1)
    # A backend may approximate the logarithm of a float32.
    logarithm = b.cast(b.apply(ops.Log(), b.cast(sums, F64) * 2.0**-_EXP_BITS), F32)
    below = b.cast(gaps, F32) * float(source.scale) + logarithm
    return result.rounded(b, below / -float(result.scale))


@quantised("L2_NORMALIZATION")
def l2_normalization(op: Operation) -> Value:
    b, (source, result) = op.b, codings(op, 1, INT8_TYPES)
    steps = source.steps(b, op.input(0))
    sums = b.apply(ops.ReduceSum((b.need.axis(-1, steps.rank),)), b.cast(steps * steps, I64))
    factors = 1 / float(result.scale) / b.sqrt(b.cast(b.maximum(sums, 1), F32))
    return result.rounded(b, b.cast(steps, F32) * factors, activation_range(op))
