"""Tables of the curves that TFLite's kernels compute in 16-bit fixed point.

Their roundings differ from the true curves' by several steps, and an LSTM's state would gather
those. So the tables are made by the same arithmetic. Numbers are held in int64, and one with n
`whole` bits stands for itself times 2**(n - 15).
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from plait.frontends.tflite.quantised.fixed_point import Multiplier
from plait.ir import Array
from plait.support.errors import ModelError

LOWEST, HIGHEST = -(2**15), 2**15 - 1


@cache
def logistic_table() -> Array:
    """For each int16 with three whole bits, from the lowest up, its logistic with none."""
    x = np.arange(LOWEST, HIGHEST + 1)
    upper = _doubled(_reciprocal_of_mean(_exp(-abs(x), 3)), 1)
    return np.select([x > 0, x < 0], [upper, HIGHEST - upper], 2**14).astype(np.int16)


@cache
def tanh_table(whole: int) -> Array:
    """For each int16 with so many whole bits, from the lowest up, its tanh with none."""
    x = np.arange(LOWEST, HIGHEST + 1)
    # tanh |x| is 2 / (1 + exp(-2|x|)) - 1, and one more whole bit doubles a number.
    size = _doubled(_reciprocal_of_mean(_exp(-abs(x), whole + 1)) - _fixed(1, 2), 2)
    return np.asarray(np.sign(x) * size, np.int16)


def hard_swish(steps: Array, scale: np.float32, output_scale: np.float32) -> Array:
    """x * relu6(x + 3) / 6, from int8 less their zero point to steps of the output."""
    fine, fine_scale = steps * 128, scale / np.float32(128)
    to_output = Multiplier.of(fine_scale / output_scale)
    # The gate is first x / 3, which saturates at one either way.
    to_gate = Multiplier.of(fine_scale / np.float32(3 / 2**15))
    exponent = int(to_gate.exponent)
    gate = _times(_doubled(fine, min(max(exponent - 1, 0), 16)), to_gate.short_fraction)
    gate = _doubled(gate, 1) if exponent > 0 else _halved(gate, -exponent)
    product = ((gate - LOWEST) >> 1) * _times(fine, to_output.short_fraction)
    if to_output.exponent > 0:
        raise ModelError("the scale of its output is too small for that of its input")
    return _halved(np.sign(product) * (abs(product) >> 15), -int(to_output.exponent))


def _exp(x: Array, whole: int) -> Array:
    """Of numbers up to zero: a series for the last quarter, and a factor for each higher bit."""
    quarter = _fixed(0.25, whole)
    part = x % quarter - quarter
    y = _exp_of_last_quarter(_doubled(part, whole))
    for bit in range(min(whole, 5) + 2):
        factor = _fixed(math.exp(-(2.0 ** (bit - 2))), 0)
        y = np.where((part - x) & (quarter << bit), _times(y, factor), y)
    return np.select([x == 0, x < _fixed(-32, whole)], [HIGHEST, 0], y)


def _exp_of_last_quarter(x: Array) -> Array:
    """Taylor's series of degree four around -1/8."""
    t = x + _fixed(1 / 8, 0)
    square = _times(t, t)
    higher = _halved(_times(square, square), 2) + _times(square, t)
    series = t + _halved(_times(higher, _fixed(1 / 3, 0)) + square, 1)
    centre = _fixed(math.exp(-1 / 8), 0)
    return np.asarray(np.minimum(centre + _times(series, centre), HIGHEST))


def _reciprocal_of_mean(x: Array) -> Array:
    """2 / (1 + x) with two whole bits, by three of Newton's steps from the best straight line."""
    mean = _halved(x + HIGHEST, 1)
    y = _fixed(48 / 17, 2) + _times(mean, _fixed(-32 / 17, 2))
    for _ in range(3):
        y = y + _doubled(_times(y, _fixed(1, 2) - _times(mean, y)), 2)
    return y


def _fixed(real: float, whole: int) -> int:
    return round(math.ldexp(real, 15 - whole))


def _times(x: Array, y: ArrayLike) -> Array:
    return np.asarray(np.minimum((x * np.asarray(y) + 2**14) >> 15, HIGHEST))


def _doubled(x: Array, times: int) -> Array:
    return np.asarray(np.clip(x << times, LOWEST, HIGHEST))


def _halved(x: Array, times: int) -> Array:
    return np.asarray(np.sign(x) * ((abs(x) + (1 << times >> 1)) >> times))
