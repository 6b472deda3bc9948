"""Rounds a layer's weights to int8, so that its results on the samples change least.

Each weight's error is made up for by those not yet rounded, as far as their inputs are correlated
(GPTQ). What is left of the mean error goes into the bias.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plait.backends.cpu.lowering.byte_pairs import LIMIT
from plait.ir import F32, Array
from plait.tools.quantize.layers import Layer
from plait.tools.quantize.ranges import Grid

_BLOCK = 64
# Of the mean variance, added to each, so that chance correlations are not trusted.
_DAMPING = 0.02
# The covariance of a deeper layer would take gigabytes, so its parts are rounded apart.
_WIDEST = 4608
# It leaves half of int32 for the products.
_LARGEST_BIAS = 2**30


class Rounded(NamedTuple):
    levels: Array  # Shaped as the weights.
    scales: Array
    correction: Array  # To add to the bias.
    noise_ratio: float  # The variance that these weights add, over that of rounding the input.


def round_weights(layer: Layer, rows: Array, grid: Grid) -> Rounded:
    """`rows` are samples of the GEMMs' input, and `grid` is what that is rounded to."""
    weights = layer.matrices()
    is_depthwise = layer.groups > 1 and layer.run == 1
    sums = None if is_depthwise else _sums_of(weights.shape[2], layer.run)
    least = np.abs(layer.bias).reshape(layer.groups, -1) / (grid.scale * _LARGEST_BIAS)
    scales = np.maximum(_scales(weights, sums), least).astype(F32)
    scales[scales == 0] = 1
    scales = np.maximum(scales, 2.0**-40)[..., None]

    mean = rows.mean(1, keepdims=True) if rows.size else np.zeros_like(weights[:, :1])
    centred = rows - mean
    levels = _compensated(weights / scales, centred, sums)
    errors = weights - levels * scales
    # A channel that hardly varies is always rounded the same way.
    drift = (rows - grid.rounded(rows)).sum(1, keepdims=True) / max(rows.shape[1], 1)
    some = centred[:, :: max(rows.shape[1] // 256, 1)]
    added = np.square(some @ errors.swapaxes(1, 2)).sum() / max(some.shape[1], 1)
    inherited = grid.noise * np.square(weights).sum()
    return Rounded(
        layer.as_weights(levels.astype(np.int8)),
        scales.ravel(),
        (errors * mean + levels * scales * drift).sum(2).ravel(),
        float(added / inherited) if inherited else 0.0,
    )


def _sums_of(depth: int, run: int) -> Array:
    """[2, depth]: the numbers of the 16-bit sums that each weight may be in, without VNNI.

    Plait adds up a pair from each of two words. Where channels do not fill those, any two
    neighbours may be a pair.
    """
    place = np.arange(depth)
    if run % 8 == 0:
        return np.stack([place // 8 * 2 + place // 2 % 2] * 2)
    return np.stack([place // 2, (depth + 1) // 2 + (place + 1) // 2])


def _scales(weights: Array, sums: Array | None) -> Array:
    """The finest at which no weight, and no sum of those of one sign, passes its limit."""
    scales = np.abs(weights).max(2) / 127
    for numbers in () if sums is None else np.unique(sums, axis=0):
        order = np.argsort(numbers, kind="stable")
        starts, ordered = np.unique(numbers[order], return_index=True)[1], weights[..., order]
        for side in (np.maximum(ordered, 0), np.maximum(-ordered, 0)):
            scales = np.maximum(scales, np.add.reduceat(side, starts, 2).max(2) / LIMIT)
    return np.asarray(scales)


def _compensated(weights: Array, rows: Array, sums: Array | None) -> Array:
    """The weights are in steps. Those of the inputs that vary most are rounded first."""
    groups, outputs, depth = weights.shape
    levels = np.empty((depth, groups, outputs), F32)
    # What each sum's positive weights may still add up to, and its negative ones.
    room = np.full((0 if sums is None else sums.max() + 1, 2, groups, outputs), LIMIT, F32)
    for order in np.array_split(np.argsort(-np.square(rows).sum((0, 1))), -(-depth // _WIDEST)):
        feedback = _feedback(rows[..., order])
        wanted = np.ascontiguousarray(weights[..., order].swapaxes(1, 2))
        errors = np.empty_like(wanted)
        for top in range(0, len(order), _BLOCK):
            block = slice(top, top + _BLOCK)
            aims = wanted[:, block] + feedback[:, block, :top] @ errors[:, :top]
            for j, place in enumerate(order[block], top):
                aim = aims[:, j - top] + (feedback[:, j, None, top:j] @ errors[:, top:j])[:, 0]
                level = np.rint(aim).clip(-127, 127)
                if sums is not None:
                    left = room[sums[:, place]]
                    above, below = left.min(0)
                    level = level.clip(-below, above)
                    room[sums[:, place]] = left - np.maximum([level, -level], 0)
                levels[place], errors[:, j] = level, wanted[:, j] - level
    return levels.transpose(1, 2, 0)


def _feedback(rows: Array) -> Array:
    """[groups, depth, depth]: how much of each earlier weight's error each weight takes up."""
    depth, backwards = rows.shape[2], np.ascontiguousarray(rows[..., ::-1])
    backwards /= np.abs(backwards).max(initial=0) or 1
    covariance = np.stack([each.T @ each for each in backwards])
    mean = np.trace(covariance, axis1=1, axis2=2)[:, None] / depth
    # Fewer rows than inputs show correlations that are not there.
    damping = _DAMPING * max(1, 4 * depth / max(rows.shape[1], 1))
    diagonal = np.arange(depth)
    covariance[:, diagonal, diagonal] += np.where(mean > 0, damping * mean, 1)
    factor = np.linalg.cholesky(covariance)
    factor /= factor[:, None, diagonal, diagonal]
    return np.ascontiguousarray(factor[:, ::-1, ::-1].swapaxes(1, 2))
