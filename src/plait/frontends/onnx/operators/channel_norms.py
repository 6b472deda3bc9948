"""The norms of image models: over batches, instances, groups and neighbouring channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

from plait import ops
from plait.frontends.common.formulas import moments
from plait.frontends.onnx.operators.layers import along_channels, stashed
from plait.frontends.onnx.operators.operands import shaped
from plait.frontends.onnx.operators.registry import axes_of, lowers, passes_on
from plait.frontends.onnx.operators.unschemed import lowers_unschemed
from plait.ir import F32, F64, Value
from plait.ops import Builder
from plait.ops.conversion import widened_float


@lowers("BatchNormalization")
def batch_normalization(
    b: Builder,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    """Training is supported from opset 14, which has `training_mode`."""
    b.need.kind("f", x.type)
    work = b.cast(x, F64 if x.dtype == F64 else F32)
    if x.rank == 1:  # A vector is a batch with one channel.
        work = b.reshape(work, (*x.shape, 1))

    def spread(given: Value) -> Value:
        given = b.cast(given, work.dtype)
        if spatial:
            return along_channels(b, given, work)
        return shaped(b, "a statistic", given, *work.shape[1:])

    scale, shift, mean, variance = map(spread, statistics)
    running = []
    if training_mode:
        before, axes = (mean, variance), (0, *range(2, x.rank))
        mean, variance = moments(b, work, axes)
        for given, old, new in zip(statistics[2:], before, (mean, variance), strict=True):
            blend = old * momentum + new * (1 - momentum)
            running.append(b.cast(b.reshape(blend, given.shape), given.dtype))
    gain = scale / b.sqrt(variance + epsilon)
    y = work * gain + (shift - mean * gain)
    return b.cast(b.reshape(y, x.shape), x.dtype), *running


@lowers("MeanVarianceNormalization", since=9)
def mean_variance_normalization(b: Builder, x: Value, *, axes: Sequence[int] = (0, 2, 3)) -> Value:
    # The function body takes only float32, and its variance cancels where the mean is large.
    work = widened_float(b, x)
    mean, variance = moments(b, work, tuple(sorted(axes_of(b, axes or range(x.rank), x.rank))))
    return b.cast((work - mean) / (b.sqrt(variance) + 1e-9), x.dtype)


@lowers("InstanceNormalization")
def instance_normalization(
    b: Builder, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5
) -> Value:
    b.need.that(x.rank > 2, f"expected an input of rank 3 or more, found {x.type}")
    y = b.apply(ops.LayerNorm(tuple(range(2, x.rank)), epsilon), widened_float(b, x))
    return _affine(b, b.cast(y, x.dtype), scale, shift)


def _affine(b: Builder, x: Value, scale: Value, shift: Value) -> Value:
    return x * along_channels(b, scale, x) + along_channels(b, shift, x)


def _normalised_groups(
    b: Builder, x: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """[batch, groups, channels / groups, *space]."""
    b.need.kind("f", x.type)
    b.need.that(x.rank >= 2, f"expected an input with a channel axis, found {x.type}")
    b.need.that(num_groups > 0, f"expected at least one group, found {num_groups}")
    batch, channels, *space = x.shape
    b.need.zero(channels % num_groups, "{} channels do not make {} groups", channels, num_groups)
    work = stashed(b, x, stash_type)
    work = b.reshape(work, (batch, num_groups, channels // num_groups, *space))
    return b.cast(b.apply(ops.LayerNorm(tuple(range(2, work.rank)), epsilon), work), x.dtype)


@lowers_unschemed("GroupNormalization")
@passes_on(_normalised_groups)
def group_normalization(
    b: Builder, x: Value, scale: Value, shift: Value, **attributes: Any
) -> Value:
    """Before opset 21, the scale and the bias have a number for each group, not each channel."""
    y = _normalised_groups(b, x, **attributes)
    return b.reshape(_affine(b, y, scale, shift), x.shape)


@lowers("GroupNormalization", since=21)
@passes_on(_normalised_groups)
def group_normalization_by_channel(
    b: Builder, x: Value, scale: Value, shift: Value, **attributes: Any
) -> Value:
    y = _normalised_groups(b, x, **attributes)
    # Scaling while the groups are apart keeps it in the norm's own loop.
    shape = (*y.shape[1:3], *[1] * (x.rank - 2))
    scale, shift = (b.reshape(along_channels(b, each, x), shape) for each in (scale, shift))
    return b.reshape(y * scale + shift, x.shape)


def lp_norm(b: Builder, x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    """The p-th root of the `total` of the p-th powers, in at least float32."""
    b.need.that(p > 0, f"p must be positive, found {p}")
    x = widened_float(b, x)
    if p == 2:
        return b.sqrt(total(x * x))
    sizes = b.apply(ops.Abs(), x)
    if p == 1:
        return total(sizes)
    return b.elementwise(ops.Pow(), total(b.elementwise(ops.Pow(), sizes, p)), 1 / p)


@lowers("LpNormalization")
def lp_normalization(b: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = lp_norm(b, x, p, partial(b.apply, ops.ReduceSum((b.need.axis(axis, x.rank),))))
    y = b.where(b.elementwise(ops.Equal(), norm, 0), 0, widened_float(b, x) / norm)
    return b.cast(y, x.dtype)


@lowers("LRN")
def local_response_normalization(
    b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    b.need.that(x.rank >= 2, f"expected an input with a channel axis, found {x.type}")
    b.need.that(size > 0, f"the size must be positive, found {size}")
    work, space = widened_float(b, x), (0,) * (x.rank - 2)
    pad = ops.Pad((0, (size - 1) // 2, *space), (0, size // 2, *space))
    squares = b.apply(pad, work * work, b.constant(0, work.dtype))
    total = reduce(add, (b.apply(ops.Slice(1, i, x.shape[1]), squares) for i in range(size)))
    damping = b.elementwise(ops.Pow(), total * (alpha / size) + bias, beta)
    return b.cast(work / damping, x.dtype)
