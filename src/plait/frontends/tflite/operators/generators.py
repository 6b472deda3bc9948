"""Operators that make a tensor from a few numbers, or from positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from plait import ops
from plait.frontends.common.positions import positions
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.shapes import require_one_scale
from plait.frontends.tflite.registry import on_stored, plain
from plait.ir import F32, F64, I32, I64, Dim, Shape, Value, dims
from plait.ops import Builder


def filled(b: Builder, element: Value, shape: Sequence[Dim]) -> Value:
    return b.apply(ops.Expand(tuple(shape)), b.reshape(element, ()))


@on_stored("FILL")
def fill(op: Operation) -> Value:
    require_one_scale(op, [1])
    return filled(op.b, op.input(1), op.sizes(0))


@plain("ZEROS_LIKE")
def zeros_like(op: Operation) -> Value:
    x = op.input(0)
    return filled(op.b, op.b.constant(0, x.dtype), x.shape)


@on_stored("DENSIFY")
def densify(op: Operation) -> Value:
    """The reader has made every sparse constant dense."""
    return op.input(0)


@plain("RANGE")
def range_(op: Operation) -> Value:
    b = op.b
    start, limit, step = (b.reshape(op.input(index), ()) for index in range(3))
    b.need.kind("if", start.type, limit.type, step.type)
    b.need.that(step.scalar != 0, "its step is zero")
    if start.dtype.kind == "i" and step.scalar is not None:
        (first,), (last,), stride = op.sizes(0), op.sizes(1), int(step.scalar)
        count = dims.ceil_div(last - first if stride > 0 else first - last, abs(stride))
    else:
        real = start.dtype if start.dtype.kind == "f" else F64
        steps = b.apply(ops.Ceil(), b.cast(limit - start, real) / b.cast(step, real))
        b.need.that(math.isfinite(steps.scalar or 0), "it has no end")
        (count,) = b.read_sizes(b.cast(steps, I64))
    b.need.at_most(0, count, "expected at least {} elements, found {}")
    return b.cast(b.apply(ops.Iota(count)), start.dtype) * step + start


@plain("ONE_HOT")
def one_hot(op: Operation) -> Value:
    b, indices, (depth,) = op.b, op.input(0), op.sizes(1, 1)
    b.need.kind("i", indices.type)
    b.need.at_most(0, depth, "expected a depth of at least {}, found {}")
    axis = b.need.axis(op.options.axis, indices.rank + 1)
    classes = positions(b, depth, axis, indices.rank + 1)
    hot = b.apply(ops.Equal(), b.unsqueeze(b.cast(indices, I64), axis), classes)
    return b.where(hot, b.reshape(op.input(2), ()), b.reshape(op.input(3), ()))


def _diagonal(b: Builder, shape: Shape) -> Value:
    return b.apply(ops.Equal(), positions(b, shape[0], 0, 2), positions(b, shape[1]))


@plain("MATRIX_DIAG")
def matrix_diag(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    size = x.shape[b.need.axis(-1, x.rank)]
    return b.where(_diagonal(b, (size, size)), b.unsqueeze(x, x.rank), 0)


@plain("MATRIX_SET_DIAG")
def matrix_set_diag(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    b.need.axis(-2, x.rank)
    rows, columns = x.shape[-2:]
    length = dims.minimum(rows, columns)
    diagonal = b.reshape(op.input(1), (*x.shape[:-2], length, 1))
    padding = ops.Pad((0,) * x.rank, (*[0] * (x.rank - 2), rows - length, 0))
    by_row = b.apply(padding, diagonal, b.constant(0, x.dtype))
    return b.where(_diagonal(b, (rows, columns)), by_row, x)


@plain("BUCKETIZE")
def bucketize(op: Operation) -> Value:
    """How many boundaries each element has reached."""
    b, x = op.b, op.input(0)
    x = x if x.dtype.kind == "f" else b.cast(x, F32)
    boundaries = b.constant(op.options.boundaries, x.dtype)
    reached = ~(b.unsqueeze(x, x.rank) < boundaries)
    return b.reshape(b.apply(ops.ReduceSum((x.rank,)), b.cast(reached, I32)), x.shape)
