"""Rounds each row of activations to uint8, on a grid from its own least value to its greatest."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from plait.backends.cpu.dsl import Expr, Kernel, View
from plait.backends.cpu.kernels.conversion import nearest_integer
from plait.backends.cpu.kernels.normalise import larger

_STEPS = 255
_NORMAL = float(np.finfo(np.float32).smallest_normal)


def quantise_rows(k: Kernel, levels: View, steps: View, lows: View, x: View) -> None:
    """x ≈ levels * steps + lows. A row with a NaN or an infinity gets a step that is NaN."""
    depth = x.shape[-1]

    def smaller(a: Expr, b: Expr) -> Expr:
        return k.select(a < b, a, b)

    for index in k.work(*x.shape[:-1], cycles=40 + depth // 2, flops=x.shape):
        row = x.at(*index)
        least, most = (k.variable(k.splat(limit)) for limit in (math.inf, -math.inf))
        poison = k.variable(k.splat(0))
        for j, count in k.vectors(depth):
            vector = row.vector(j, count=count)
            least.value = smaller(k.padded(vector, count, math.inf), least.value)
            most.value = larger(k, k.padded(vector, count, -math.inf), most.value)
            poison.value += k.padded(vector, count, 0) * 0
        low, high = k.across(least.value, smaller), k.across(most.value, partial(larger, k))
        step = larger(k, (high - low) / _STEPS, k.lift(_NORMAL, x.dtype))
        steps[*index, 0], lows[*index, 0] = step + k.across(poison.value, Expr.__add__), low
        inverse = k.splat(1 / step)
        for j, count in k.vectors(depth):
            level = smaller((row.vector(j, count=count) - low) * inverse, k.splat(_STEPS))
            levels.store(*index, j, value=nearest_integer(level).astype(levels.dtype), count=count)
