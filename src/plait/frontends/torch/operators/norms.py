"""Normalisations. Their scales and shifts are element-wise ops, which a backend fuses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.frontends.common.formulas import inverse_deviation, moments
from plait.frontends.common.movement import along_axis
from plait.frontends.torch.operators.operands import (
    as_result,
    axis_of,
    decline_if,
    with_axis,
    working,
)
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import Dim, Value
from plait.ops import Builder
from plait.ops.composites import LogSoftmax

Results = list[Value | None]


def _affine(b: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * b.cast(weight, x.dtype) if weight else x
    return x + b.cast(bias, x.dtype) if bias else x


def _statistics(c: AtenCall, x: Value, axes: tuple[int, ...], eps: float) -> Results:
    """The mean and the inverse deviation, if the graph reads either."""
    if not any(user.users and user.args[1:] != (0,) for user in c.node.users):
        return [None, None]
    mean, variance = moments(c.b, x, axes)
    return [as_result(c, mean, 1), as_result(c, inverse_deviation(c.b, variance, eps), 2)]


@lowers("native_layer_norm.default")
def layer_norm(
    c: AtenCall,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> Results:
    x, axes = working(c, x), tuple(range(x.rank - len(shape), x.rank))
    y = _affine(c.b, c.b.apply(ops.LayerNorm(axes, eps), x), weight, bias)
    return [c.operand(y), *_statistics(c, x, axes, eps)]


@lowers("rms_norm.default")
def rms_norm(
    c: AtenCall,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    x, axes = working(c, x), tuple(range(x.rank - len(shape), x.rank))
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    y = c.b.apply(ops.LayerNorm(axes, eps, centred=False), x)
    return c.operand(_affine(c.b, y, weight, None))


@lowers("native_group_norm.default")
def group_norm(
    c: AtenCall,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Dim,
    channels: Dim,
    pixels: Dim,
    groups: int,
    eps: float,
) -> Results:
    b, split, space = c.b, (groups, channels // groups), x.shape[2:]
    x = b.reshape(working(c, x), (batch, *split, *space))
    axes = tuple(range(2, x.rank))
    weight, bias = (each and b.reshape(each, split + (1,) * len(space)) for each in (weight, bias))
    y = _affine(b, b.apply(ops.LayerNorm(axes, eps), x), weight, bias)
    return [as_result(c, y), *_statistics(c, x, axes, eps)]


@lowers("_native_batch_norm_legit_no_training.default")
def batch_norm(
    c: AtenCall,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Results:
    b, x = c.b, working(c, x)
    scale = _affine(b, inverse_deviation(b, b.cast(variance, x.dtype), eps), weight, None)
    shift = _affine(b, -b.cast(mean, x.dtype), scale, bias)
    y = _affine(b, x, along_axis(b, scale, 1, x.rank), along_axis(b, shift, 1, x.rank))
    return [c.operand(y), None, None]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_by_own_statistics(
    c: AtenCall,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    """Instance norm arrives as this, with its batch folded into the channels."""
    decline_if(not training, "it has no statistics")
    b, x = c.b, working(c, x)
    axes = tuple(axis for axis in range(x.rank) if axis > 1 or (axis == 0 and x.shape[0] != 1))
    weight, bias = (each and along_axis(b, each, 1, x.rank) for each in (weight, bias))
    y = _affine(b, b.apply(ops.LayerNorm(axes, eps), x), weight, bias)
    return [c.operand(y), *_statistics(c, x, axes, eps)]


@lowers("native_batch_norm.default", "_native_batch_norm_legit.default")
def batch_norm_in_either_mode(
    c: AtenCall,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if mean is None or variance is None:
        return batch_norm_by_own_statistics(c, x, weight, bias, training, momentum, eps)
    decline_if(training, "it updates running statistics, as in training")
    return batch_norm(c, x, weight, bias, mean, variance, momentum, eps)


def _scores(c: AtenCall, x: Value, dim: int) -> tuple[Value, int]:
    return with_axis(c.b, working(c, x)), axis_of(c.b, dim, x.rank)


@lowers("_softmax.default")
def softmax(c: AtenCall, x: Value, dim: int, half_to_float: bool) -> Value:
    x, axis = _scores(c, x, dim)
    return as_result(c, c.b.apply(ops.Softmax(axis), x))


@lowers("_log_softmax.default")
def log_softmax(c: AtenCall, x: Value, dim: int, half_to_float: bool) -> Value:
    x, axis = _scores(c, x, dim)
    return as_result(c, c.b.apply(LogSoftmax(axis), x))


@lowers("_safe_softmax.default")
def safe_softmax(c: AtenCall, x: Value, dim: int, dtype: object = None) -> Value:
    """Zeros for a row that is all -inf."""
    b, (x, axis) = c.b, _scores(c, x, dim)
    is_masked = b.elementwise(ops.Equal(), b.apply(ops.ReduceMax((axis,)), x), -math.inf)
    return as_result(c, b.where(is_masked, 0, b.apply(ops.Softmax(axis), x)))
