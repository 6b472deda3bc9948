"""Products, norms and softmax."""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.frontends.common.formulas import inverse_deviation, moments
from plait.frontends.onnx.files import element_type
from plait.frontends.onnx.operators.registry import lowers
from plait.frontends.onnx.operators.shapes import flatten
from plait.ir import F64, Op, Value, elements
from plait.ops import Builder
from plait.ops.composites import LogSoftmax
from plait.support.errors import UnsupportedError


@lowers("MatMul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    return product(b, ops.MatMul(), x, y)


def product(b: Builder, op: Op, x: Value, y: Value, *others: Value) -> Value:
    """Apply a product of matrices, in which a vector is a row on the left, or else a column."""
    left = b.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    right = b.reshape(y, (*y.shape, 1)) if y.rank == 1 else y
    result = b.apply(op, left, right, *others)
    *batch, rows, columns = result.shape
    return b.reshape(result, batch + [rows] * (x.rank > 1) + [columns] * (y.rank > 1))


@lowers("Gemm")
def gemm(
    b: Builder,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    b.need.that(x.rank > 0 and y.rank == 2, f"cannot multiply {x.type} by {y.type}")
    if elements.kind(x.dtype) != "f":
        alpha, beta = (_integer_factor(each, x) for each in (alpha, beta))
    x = b.transpose_matrices(x) if transA and x.rank > 1 else x
    y = b.transpose_matrices(y) if transB else y
    result = matmul(b, x, y) * alpha
    return result + bias * beta if bias and beta else result


def _integer_factor(factor: float, x: Value) -> int:
    """The specification does not say where a fraction would be rounded."""
    limits = np.iinfo(x.dtype)
    if factor % 1 or not limits.min <= factor <= limits.max:
        raise UnsupportedError(f"alpha and beta must be values of {x.dtype}, found {factor}")
    return int(factor)


@lowers("Softmax")
def flat_softmax(b: Builder, x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    return b.reshape(softmax(b, _rows(b, x, axis)), x.shape)


@lowers("Softmax", since=13)
def softmax(b: Builder, x: Value, *, axis: int = -1) -> Value:
    return b.apply(ops.Softmax(b.need.axis(axis, x.rank)), x)


@lowers("LogSoftmax")
def flat_log_softmax(b: Builder, x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    return b.reshape(log_softmax(b, _rows(b, x, axis)), x.shape)


@lowers("LogSoftmax", since=13)
def log_softmax(b: Builder, x: Value, *, axis: int = -1) -> Value:
    return b.apply(LogSoftmax(b.need.axis(axis, x.rank)), x)


def _rows(b: Builder, x: Value, axis: int) -> Value:
    return x if b.need.axis(axis, x.rank) == x.rank - 1 else flatten(b, x, axis=axis)


def stashed(b: Builder, x: Value, stash_type: int) -> Value:
    b.need.kind("f", x.type)
    return x if x.dtype == F64 else b.cast(x, element_type(stash_type))


@lowers("LayerNormalization")
def layer_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    axes = tuple(range(b.need.axis(axis, x.rank), x.rank))
    work = stashed(b, x, stash_type)
    y = b.cast(b.apply(ops.LayerNorm(axes, epsilon), work), x.dtype) * scale
    mean, variance = moments(b, work, axes)
    inverse = inverse_deviation(b, variance, epsilon)
    stash = element_type(stash_type)
    return y + shift if shift else y, b.cast(mean, stash), b.cast(inverse, stash)


@lowers("RMSNormalization")
def rms_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    norm = ops.LayerNorm(tuple(range(b.need.axis(axis, x.rank), x.rank)), epsilon, centred=False)
    return b.cast(b.apply(norm, stashed(b, x, stash_type)), scale.dtype) * scale


def along_channels(b: Builder, vector: Value, x: Value) -> Value:
    """Shape a vector with one number per channel so that it broadcasts against `x`."""
    b.need.that(x.rank >= 2, f"expected an input with a channel axis, found {x.type}")
    b.need.that(vector.rank == 1, f"expected one number per channel, found {vector.type}")
    b.need.equal(vector.shape[0], x.shape[1], "expected {} channels, found {}")
    return b.reshape(vector, vector.shape + (1,) * (x.rank - 2))
