"""How far one engine's results are from another's."""

from __future__ import annotations

import math

import numpy as np

from plait.ir import Array


def relative_error(found: Array, expected: Array) -> float:
    """The relative L2 distance. It is infinite unless shapes, NaNs and infinities all match."""
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind == "O":
        return 0.0 if np.array_equal(found, expected) else math.inf
    if expected.dtype.kind == "c":
        found, expected = (np.stack([array.real, array.imag]) for array in (found, expected))
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(found)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    distance, size = l2_norm(found[finite] - expected[finite]), l2_norm(expected[finite])
    if not size:
        return math.inf if distance else 0.0
    return distance / size


def l2_norm(array: Array) -> float:
    # Not `linalg.norm`, which would wake BLAS threads just before the timing.
    return math.sqrt(np.square(array, dtype=np.float64).sum())
