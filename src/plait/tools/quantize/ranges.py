"""Chooses the uint8 grid of an activation, from a histogram of its values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plait.ir import F32, Array

# A float's upper half is its bin, so no range need be known beforehand.
_BINS = 1 << 16
_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << 16) | 0x8000).view(F32)
# Clipping errs to one side, and on the values that say most, so it harms more than rounding.
_CLIPPING_COST = 4
_SHARES = 2 ** -np.linspace(0, 4, 49)
_LEAST_SCALE = 2.0**-40


class Grid(NamedTuple):
    scale: float
    zero: int
    noise: float  # The mean squared error of a value.

    def rounded(self, x: Array) -> Array:
        return np.asarray(np.rint(x / self.scale).clip(-self.zero, 255 - self.zero) * self.scale)


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, x: Array) -> None:
        self._counts += np.bincount(x.ravel().view(np.uint32) >> 16, minlength=_BINS)

    @property
    def is_finite(self) -> bool:
        return not self._counts[~np.isfinite(_CENTRES)].any()

    def grid(self) -> Grid:
        """The one with the least error. Zero is always on it, since padding must be exact."""
        used = (self._counts > 0) & (np.abs(_CENTRES) > _LEAST_SCALE)
        if not used.any():
            return Grid(1.0, 0, 0.0)
        values, shares = _CENTRES[used].astype(float), self._counts[used] / self._counts.sum()
        lows, highs = min(values.min(), 0) * _SHARES, max(values.max(), 0) * _SHARES
        below = np.maximum(lows[:, None] - values, 0) ** 2 @ shares
        above = np.maximum(values - highs[:, None], 0) ** 2 @ shares
        steps = (highs - lows[:, None]) / 255
        rounding, clipping = steps**2 / 12 * shares.sum(), below[:, None] + above
        best = np.unravel_index(np.argmin(rounding + _CLIPPING_COST * clipping), steps.shape)
        scale = float(F32.type(max(steps[best], _LEAST_SCALE)))
        return Grid(scale, round(-lows[best[0]] / scale), float((rounding + clipping)[best]))
