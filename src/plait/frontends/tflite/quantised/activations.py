"""Functions of one quantised element. Straight lines are arithmetic, and curves are tables."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from plait import ops
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.activations import RECTIFIERS
from plait.frontends.tflite.quantised import interpolated, short_curves
from plait.frontends.tflite.quantised.coding import INT8_TYPES, Coding, codings, looked_up
from plait.frontends.tflite.quantised.fixed_point import scaled
from plait.frontends.tflite.registry import quantised
from plait.ir import F32, F64, I32, Array, Value

# Evaluated in float64, so that the tables do not depend on the machine's float32 library.
_CURVES: dict[str, Callable[[Array], Array]] = {
    "COS": np.cos,
    "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
    "EXP": np.exp,
    "LOG": lambda x: np.log(np.maximum(x, 0)),
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "SIN": np.sin,
    "TANH": np.tanh,
}


@quantised(*RECTIFIERS)
def relu(op: Operation) -> Value:
    b, (source, result), within = op.b, codings(op, 1), RECTIFIERS[op.type]
    steps = source.steps(b, op.input(0))
    if source.scale == result.scale:
        return result.stored(b, steps, within)
    return result.rescaled(b, steps, source.multiplier_to(result), within)


@quantised("ABS")
def absolute(op: Operation) -> Value:
    b, (source, result) = op.b, codings(op, 1)
    size = b.apply(ops.Abs(), source.steps(b, op.input(0)))
    return result.rescaled(b, size, source.multiplier_to(result), (0, math.inf))


@quantised("LEAKY_RELU", "PRELU")
def leaky_relu(op: Operation) -> Value:
    b, (source, result) = op.b, codings(op, 1)
    steps = source.steps(b, op.input(0))
    if op.type == "PRELU":
        slopes = Coding.of(op.tensor(1), INT8_TYPES)  # Under int16 too.
        leaked, slope = steps * slopes.steps(b, op.input(1)), slopes.scale
    else:
        leaked, slope = steps, np.float32(op.options.alpha)
    below = scaled(b, leaked, source.multiplier_to(result, slope))
    above = scaled(b, steps, source.multiplier_to(result), signed=False)
    return result.stored(b, b.where(steps < 0, below, above))


def _tabulated(op: Operation, curve: Callable[[Array], Array]) -> Value:
    source, result = codings(op, 1, INT8_TYPES)
    real = (source.all_steps.astype(F32) * source.scale).astype(F64)
    return looked_up(op.b, result.nearest(np.nan_to_num(curve(real))), op.input(0), source.lowest)


@quantised(*_CURVES)
def curve(op: Operation) -> Value:
    if op.type in ("LOGISTIC", "TANH") and op.tensor(0).element == "int16":
        return interpolated.sigmoid(op)
    return _tabulated(op, _CURVES[op.type])


@quantised("GELU")
def gelu(op: Operation) -> Value:
    def exact(x: Array) -> Array:
        return np.asarray(x / 2 * np.vectorize(math.erfc)(-x * math.sqrt(0.5)))

    def approximate(x: Array) -> Array:
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))

    return _tabulated(op, approximate if op.options.approximate else exact)


@quantised("HARD_SWISH")
def hard_swish(op: Operation) -> Value:
    source, result = codings(op, 1, INT8_TYPES)
    steps = short_curves.hard_swish(source.all_steps, source.scale, result.scale)
    return looked_up(op.b, result.saturated(steps), op.input(0), source.lowest)


@quantised("SQRT", "RSQRT")
def root(op: Operation) -> Value:
    """The table runs down to zero, so a negative number fails the call, as it does in LiteRT."""
    b, (source, result) = op.b, codings(op, 1, INT8_TYPES)
    roots = np.sqrt(np.arange(source.highest - source.zero, -1, -1) * float(source.scale))
    table = b.constant(result.nearest(roots if op.type == "SQRT" else 1 / roots))
    return b.apply(ops.Gather(0), table, source.highest - b.cast(op.input(0), I32))
