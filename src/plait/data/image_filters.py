"""The weights of Pillow's antialiased filters, worked out by the same steps in float64."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL.Image import Resampling

from plait.ir import Array


def _bicubic(x: Array) -> Array:
    x = abs(x)
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return np.asarray(np.where(x < 1, near, far * (x < 2)))


def _hamming(x: Array) -> Array:
    # Pillow writes these two as float32.
    window = np.float32(0.54) + np.float32(0.46) * np.cos(x * np.pi)
    return np.where(x == 0, 1, np.sinc(x) * window * (abs(x) < 1))


# How far each reaches, and its curve.
FILTERS: dict[int, tuple[float, Callable[[Array], Array]]] = {
    Resampling.BOX: (0.5, lambda x: (x > -0.5) & (x <= 0.5)),
    Resampling.BILINEAR: (1, lambda x: np.maximum(1 - abs(x), 0)),
    Resampling.HAMMING: (1, _hamming),
    Resampling.BICUBIC: (2, _bicubic),
    Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3) * (abs(x) < 3)),
}


@lru_cache(64)
def taps(resample: int, source: int, resized: int, kept: range, fraction_bits: int) -> Array:
    """For each pixel that is `kept` along an axis: its first tap, their number, their weights."""
    reach, curve = FILTERS[resample]
    scale = source / resized
    stretch = max(scale, 1)
    centres = (np.arange(kept.start, kept.stop) + 0.5) * scale
    first = np.maximum((centres - reach * stretch + 0.5).astype(int), 0)
    counts = np.minimum((centres + reach * stretch + 0.5).astype(int), source) - first
    steps = np.arange(counts.max())[:, None]
    weights = curve((steps + first - centres + 0.5) * (1 / stretch)) * (steps < counts)
    totals = weights.sum(0)
    weights = weights / np.where(totals == 0, 1, totals) * (1 << fraction_bits)
    table = np.vstack([first, counts, weights + np.copysign(0.5, weights)])
    return table.T.astype(np.int32, order="C")
