"""How far apart two tensors are, and how far rounding alone could have taken them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from plait.ir import Array, DType, elements
from plait.runtime.inputs import format_shape
from plait.tools.bench.agreement import l2_norm, relative_error
from plait.tools.verify.pieces import Tensors

# Rounding explains an error of up to this many times what a jitter of the inputs causes.
MARGIN = 4


@dataclass(frozen=True)
class Gap:
    tensor: str
    error: float
    allowed: float
    detail: str = ""  # Why the error is infinite.
    steps: float = math.inf  # The largest difference between two small integers.

    @property
    def is_wide(self) -> bool:
        return not self.error <= self.allowed

    def is_explained_by(self, wobble: float) -> bool:
        # A jitter that leaves a function's domain says nothing of its finite values.
        return self.error == wobble if math.isinf(wobble) else self.error <= MARGIN * wobble


def gap_between(name: str, found: Array, expected: Array, tolerance: float) -> Gap:
    """Only floats may differ at all."""
    allowed = tolerance if elements.kind(expected.dtype) in "fc" else 0.0
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return Gap(name, math.inf, allowed, f"it is {_type(found)}, not {_type(expected)}")
    if expected.dtype.kind in "iu" and expected.itemsize == 8:
        # Subtracted as floats, large integers that differ would seem equal.
        distance = np.maximum(found, expected) - np.minimum(found, expected)
        size = max(l2_norm(expected), 1.0)
        return Gap(name, l2_norm(np.asarray(distance).view(np.uint64)) / size, allowed)
    error = relative_error(found, expected)
    if expected.dtype.kind in "iu" and error:
        steps = int(np.abs(found.astype(np.int64) - expected).max())
        return Gap(name, error, allowed, _mismatch(found, expected) * math.isinf(error), steps)
    return Gap(name, error, allowed, _mismatch(found, expected) if math.isinf(error) else "")


def tolerance_among(tensors: Iterable[Array], tolerance: float) -> float:
    """A value that passes through a half-precision tensor is no more exact than that."""
    halves = {array.dtype for array in tensors if elements.is_half(array.dtype)}
    return max([tolerance, *(MARGIN * _epsilon(dtype) for dtype in halves)])


def jittered(feeds: Tensors, spare_whole_numbers: bool) -> Iterator[Tensors]:
    """The feeds, as other roundings might have left them.

    Each draw comes with its mirror image, so that a value at a threshold crosses it in one.
    """
    loose = {
        name: array
        for name, array in feeds.items()
        if elements.kind(array.dtype) == "f"
        and not elements.is_storage_only(array.dtype)
        and not (spare_whole_numbers and np.array_equal(array, np.round(array)))
    }
    random = np.random.default_rng(0)
    for _ in range(3 if loose else 0):
        noise = {name: np.asarray(random.standard_normal(x.shape)) for name, x in loose.items()}
        for sign in (1, -1):
            yield {**feeds, **{name: _nudged(loose[name], sign * noise[name]) for name in loose}}


def _nudged(array: Array, noise: Array) -> Array:
    # A half is rounded once, from a float32 result. Wider floats are rounded at every step.
    scale = _epsilon(array.dtype) * (1 if elements.is_half(array.dtype) else 8)
    with np.errstate(all="ignore"):
        moved = (array.astype(np.float64) * (1 + scale * noise)).astype(array.dtype)
    return np.where(np.isfinite(moved), moved, array)


def _epsilon(dtype: DType) -> float:
    form = elements.float_format(dtype)
    assert form is not None
    return 2.0**-form.mantissa_bits


def _type(array: Array) -> str:
    return f"{array.dtype}{format_shape(array.shape)}"


def _mismatch(found: Array, expected: Array) -> str:
    if expected.dtype.kind == "O":
        return "its strings differ"
    finite = np.isfinite(found).all() and np.isfinite(expected).all()
    return "it should be all zeros" if finite else "its NaNs or infinities differ"
