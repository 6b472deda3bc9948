"""The norms of image models: over instances, groups and neighbouring channels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from plait import ops
from plait.formats.onnx.operators.layers import along_channels, stashed
from plait.formats.onnx.operators.registry import lowers
from plait.ir import Value
from plait.ops import Builder
from plait.ops.conversion import widened_float


@lowers("InstanceNormalization")
def instance_normalization(
    b: Builder, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5
) -> Value:
    b.need.that(x.rank > 2, f"expected an input of rank 3 or more, found {x.type}")
    y = b.apply(ops.LayerNorm(tuple(range(2, x.rank)), epsilon), widened_float(b, x))
    return _affine(b, b.cast(y, x.dtype), scale, shift)


def _affine(b: Builder, x: Value, scale: Value, shift: Value) -> Value:
    return b.add(b.mul(x, along_channels(b, scale, x)), along_channels(b, shift, x))


@lowers("GroupNormalization")
def group_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """Before opset 21, the scale and the bias have a number for each group, not each channel."""
    y = _normalised_groups(b, x, num_groups, epsilon, stash_type)
    return b.reshape(_affine(b, y, scale, shift), x.shape)


@lowers("GroupNormalization", since=21)
def group_normalization_by_channel(
    b: Builder,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    y = _normalised_groups(b, x, num_groups, epsilon, stash_type)
    # Scaling while the groups are apart keeps it in the norm's own loop.
    shape = (*y.shape[1:3], *[1] * (x.rank - 2))
    scale, shift = (b.reshape(along_channels(b, each, x), shape) for each in (scale, shift))
    return b.reshape(b.add(b.mul(y, scale), shift), x.shape)


def _normalised_groups(b: Builder, x: Value, groups: int, epsilon: float, stash_type: int) -> Value:
    """[batch, groups, channels / groups, *space]."""
    b.need.kind("f", x.type)
    b.need.that(x.rank >= 2, f"expected an input with a channel axis, found {x.type}")
    b.need.that(groups > 0, f"expected at least one group, found {groups}")
    batch, channels, *space = x.shape
    b.need.zero(channels % groups, "{} channels do not make {} groups", channels, groups)
    work = stashed(b, x, stash_type)
    work = b.reshape(work, (batch, groups, channels // groups, *space))
    return b.cast(b.apply(ops.LayerNorm(tuple(range(2, work.rank)), epsilon), work), x.dtype)


def lp_norm(b: Builder, x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    """The p-th root of the `total` of the p-th powers, in at least float32."""
    b.need.that(p > 0, f"p must be positive, found {p}")
    x = widened_float(b, x)
    if p == 2:
        return b.sqrt(total(b.mul(x, x)))
    sizes = b.apply(ops.Abs(), x)
    if p == 1:
        return total(sizes)
    return b.elementwise(ops.Pow(), total(b.elementwise(ops.Pow(), sizes, p)), 1 / p)


@lowers("LpNormalization")
def lp_normalization(b: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = lp_norm(b, x, p, partial(b.apply, ops.ReduceSum((b.need.axis(axis, x.rank),))))
    y = b.where(b.elementwise(ops.Equal(), norm, 0), 0, b.div(widened_float(b, x), norm))
    return b.cast(y, x.dtype)


@lowers("LRN")
def local_response_normalization(
    b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    b.need.that(x.rank >= 2, f"expected an input with a channel axis, found {x.type}")
    b.need.that(size > 0, f"the size must be positive, found {size}")
    work, space = widened_float(b, x), (0,) * (x.rank - 2)
    pad = ops.Pad((0, (size - 1) // 2, *space), (0, size // 2, *space))
    squares = b.apply(pad, b.mul(work, work), b.constant(0, work.dtype))
    total = reduce(b.add, (b.apply(ops.Slice(1, i, x.shape[1]), squares) for i in range(size)))
    damping = b.elementwise(ops.Pow(), b.add(b.mul(total, alpha / size), bias), beta)
    return b.cast(b.div(work, damping), x.dtype)
