"""Activations, statistics and running totals that several formats have."""

from __future__ import annotations

from plait import ops
from plait.ir import Value
from plait.ops import Builder
from plait.ops.cumulative import Cumulative
from plait.ops.elementwise import Expm1


def leaky(b: Builder, x: Value, slope: Value | float) -> Value:
    return b.where(x < 0, x * slope, x)


def exponential_linear(
    b: Builder, x: Value, alpha: float | None = None, width: float | None = None
) -> Value:
    """ELU, or with a `width` CELU. A parameter that is left out costs no op."""
    curve = b.apply(Expm1(), x if width is None else x / width)
    return b.where(x < 0, curve if alpha is None else curve * alpha, x)


def moments(b: Builder, x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the variance."""
    mean = b.apply(ops.ReduceMean(axes), x)
    centred = x - mean
    return mean, b.apply(ops.ReduceMean(axes), centred * centred)


def inverse_deviation(b: Builder, variance: Value, epsilon: float) -> Value:
    return 1 / b.sqrt(variance + epsilon)


def running(b: Builder, op: Cumulative, x: Value, exclusive: int) -> Value:
    """Running sums or products. An `exclusive` one leaves out the element at its own position."""
    if exclusive:
        shift = ops.Pad(tuple(int(i == op.axis) for i in range(x.rank)), (0,) * x.rank)
        shifted = b.apply(shift, x, b.constant(isinstance(op.combine, ops.Mul), x.dtype))
        x = b.apply(ops.Slice(op.axis, 0, x.shape[op.axis]), shifted)
    return b.apply(op, x)
