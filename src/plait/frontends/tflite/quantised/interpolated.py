"""The functions of int16 activations, which TFLite's kernels interpolate between a few points.

The interpolation is off by a few steps, so to agree with the kernels these follow it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from plait import ops
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.quantised.coding import Coding, codings, looked_up
from plait.frontends.tflite.quantised.fixed_point import Multiplier, nearest, scaled, shifted_right
from plait.frontends.tflite.quantised.short_curves import HIGHEST, LOWEST
from plait.ir import I32, I64, Array, Value
from plait.ops.elementwise import Shift
from plait.support.errors import UnsupportedError

_ONE = 2**15
_EXP_REACH = 10  # Below minus this, the exponential counts as flat.
_POINTS_PER_UNIT = 24  # Of the logistic's argument.


def _source(op: Operation) -> Coding:
    source, result = codings(op, 1, ["int16"])
    if source.zero or result.zero or abs(float(result.scale) * _ONE - 1) > 1e-3:
        raise UnsupportedError("on int16, it needs zero points of 0 and results in steps of 2**-15")
    return source


def _points(curve: Callable[[Array], Array], places: Array, one: int) -> Array:
    """A curve's values, each moved by half the error of the straight line to the next."""
    exact = curve(places) * one
    points = nearest(exact)
    middles = nearest(curve((places[:-1] + places[1:]) / 2) * one)
    points[:-1] -= nearest((nearest((points[:-1] + exact[1:]) / 2) - middles) / 2)
    return points


def _table(curve: Callable[[Array], Array], first: float, last: float) -> Array:
    """For each int16 from the lowest up, which together span `first` to `last`."""
    points = np.minimum(_points(curve, np.linspace(first, last, 513), _ONE), HIGHEST)
    rises = (np.diff(points)[:, None] * np.arange(128) + 64) >> 7
    return np.asarray(points[:-1, None] + rises, np.int16).reshape(-1)


def sigmoid(op: Operation) -> Value:
    """LOGISTIC or TANH, which is the logistic of twice the argument, stretched."""
    source, is_tanh = _source(op), op.type == "TANH"
    # The kernels hold the argument in units of 2**-12 / 3, by a multiplier cut to 15 bits.
    mantissa, exponent = math.frexp(float(source.scale) * 3 * 2**12)
    size = abs(np.floor(source.all_steps * math.ldexp(int(mantissa * _ONE), exponent - 15) + 0.5))
    knots = np.arange(256)
    points = _points(lambda x: 1 / (1 + np.exp(-x)), knots / _POINTS_PER_UNIT, 2 * _ONE)
    rise = np.interp(size / (256 if is_tanh else 512), knots, points) - _ONE
    steps = nearest(np.sign(source.all_steps) * (rise if is_tanh else rise / 2))
    table = source.saturated(steps if is_tanh else steps + _ONE // 2)
    return looked_up(op.b, table, op.input(0), LOWEST)


def softmax(op: Operation) -> Value:
    b, x, source = op.b, op.b.cast(op.input(0), I32), _source(op)
    axes = (b.need.axis(-1, x.rank),)
    b.need.at_most(x.shape[-1], 2**16, "rows of {} overflow the sum, which takes at most {}")
    by = Multiplier.of(float(source.scale) * op.options.beta / (_EXP_REACH / (2**16 - 1)))
    b.need.that(bool(by.exponent <= 15), "the scale of its input is too large")
    gaps = b.maximum(scaled(b, x - b.apply(ops.ReduceMax(axes), x), by), LOWEST - HIGHEST)
    terms = b.cast(looked_up(b, _table(np.exp, -_EXP_REACH, 0), gaps, LOWEST - HIGHEST), I64)
    sums = b.apply(ops.ReduceSum(axes), terms)

    # A sum is 2**bits * (1 + fraction), and the reciprocal of the second factor is in a table.
    reached = b.constant(2 ** np.arange(1, 31), I64) <= sums
    bits = b.apply(ops.ReduceSum(axes), b.cast(reached, I64))
    raised = shifted_right(b, b.apply(Shift(left=True), sums, 30 - bits) + 2**13, 14)
    reciprocals = _table(lambda fraction: 1 / (1 + fraction), 0, 1)
    factors = b.cast(looked_up(b, reciprocals, b.minimum(raised, 2**17 - 1), 2**16), I64)
    doubled = b.apply(Shift(left=False), terms * factors, bits - 1)
    return b.cast(b.minimum(shifted_right(b, doubled + 1, 1), HIGHEST), source.dtype)
