"""Fourier transforms, as products with a constant basis.

That takes n² steps and not n log n, but at the lengths of audio frames and image rows it runs on
the product kernel at full speed. Complex numbers are a last axis of size two.
"""

from __future__ import annotations

from typing import TypeGuard

import numpy as np

from plait import ops
from plait.errors import UnsupportedError
from plait.formats.onnx.operators.registry import NoLowering, integers, lowers
from plait.ir import Array, Dim, DType, Value, dims
from plait.ops import Builder
from plait.ops.conversion import widened_float
from plait.ops.precise import Precise

_LONGEST = 4096


@lowers("DFT")
def dft_along_attribute(
    b: Builder,
    x: Value,
    length: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    return dft(b, x, length, b.constant(axis), inverse=inverse, onesided=onesided)


@lowers("DFT", since=20)
def dft(
    b: Builder,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    """Lowered where the length is fixed, and at most 4096."""
    parts = _parts(b, x)
    along = b.need.axis(_scalar(b, axis) if axis else -2, x.rank)
    b.need.that(along < x.rank - 1, "the last axis holds the parts of a number, not a signal")
    size, halved = x.shape[along], bool(inverse and onesided)
    n = _length(b, _scalar(b, length) if length else 2 * (size - 1) if halved else size)
    basis = _basis(n, parts, bool(inverse), bool(onesided), (work := widened_float(b, x)).dtype)
    used, _, *results = basis.shape
    # A signal that is too short is padded with zeros, which the rest of the basis would meet.
    used = dims.minimum(used, size)
    matrix = b.apply(ops.Slice(0, 0, used), b.constant(basis))
    order = [*range(along), *range(along + 1, x.rank - 1), along, x.rank - 1]
    signals = b.transpose(b.apply(ops.Slice(along, 0, used), work), order)
    others = signals.shape[:-2]
    y = b.apply(
        Precise(ops.MatMul()),
        b.reshape(signals, (dims.product(others), used * parts)),
        b.reshape(matrix, (used * parts, dims.product(results))),
    )
    y = b.transpose(b.reshape(y, (*others, *results)), np.argsort(order).tolist())
    return b.cast(y, x.dtype)


@lowers("STFT")
def stft(
    b: Builder,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    """Lowered where the frames' length is fixed, and at most 4096."""
    is_bare = x.rank == 2  # As PyTorch exports a real signal.
    x = b.reshape(x, (*x.shape, 1)) if is_bare else x
    b.need.that(x.rank == 3, f"expected a signal of rank 3, found {x.type}")
    parts, stride = _parts(b, x), _scalar(b, step)
    size = _scalar(b, length) if length else window.type.size if window else x.shape[1]
    if is_bare and not _has_basis(size):
        # Not `NoLowering`: `onnx.reference` would take the batch for the signal.
        raise UnsupportedError(f"frames of length {size} need a signal of rank 3")
    n = _length(b, size)
    basis = _basis(n, parts, False, bool(onesided), (work := widened_float(b, x)).dtype)
    bins = basis.shape[2]
    filters = b.constant(basis.reshape(n, parts, 2 * bins).T)
    if window:
        b.need.equal(n, window.type.size, "expected a window of length {}, found {}")
        filters = b.mul(filters, b.reshape(widened_float(b, window), (n,)))
    y = b.apply(Precise(ops.Conv((ops.Sweep(n, stride),))), b.transpose_matrices(work), filters)
    return b.cast(b.reshape(b.transpose_matrices(y), (x.shape[0], y.shape[2], bins, 2)), x.dtype)


def _scalar(b: Builder, given: Value) -> int:
    numbers = integers(b, given)
    b.need.that(len(numbers) == 1, f"expected a scalar, found {given.type}")
    return numbers[0]


def _parts(b: Builder, x: Value) -> int:
    b.need.that(x.rank >= 2, f"expected a signal of rank 2 or more, found {x.type}")
    parts = x.shape[-1]
    if not isinstance(parts, int):
        raise NoLowering("a signal that may be real or complex has no lowering")
    b.need.that(parts in (1, 2), f"expected a last axis of size 1 or 2, found {x.type}")
    return parts


def _has_basis(n: Dim) -> TypeGuard[int]:
    return isinstance(n, int) and n <= _LONGEST


def _length(b: Builder, n: Dim) -> int:
    if not _has_basis(n):
        raise NoLowering(f"a length that varies or is over {_LONGEST} has no lowering")
    b.need.that(n > 0, f"expected a positive length, found {n}")
    return n


def _basis(n: int, parts: int, inverse: bool, onesided: bool, dtype: DType) -> Array:
    """[inputs, their parts, results, their parts]."""
    every, half = np.arange(n), np.arange(n // 2 + 1)
    roots = np.exp((2j if inverse else -2j) * np.pi * every / n)
    # Rounding makes the zeros at the quarter turns exact.
    roots = roots.round(15) / (n if inverse else 1)
    inputs, results = (
        (every, every) if not onesided else (half, every) if inverse else (every, half)
    )
    turned = np.stack([roots, roots * 1j][:parts]).view(np.float64).reshape(parts, n, 2)
    basis: Array = turned.astype(dtype)[:, np.outer(inputs, results) % n].swapaxes(0, 1)
    if inverse and onesided:
        # Each frequency but the two ends stands for its conjugate too, so the result is real.
        basis = basis[..., :1]
        basis[1 : (n + 1) // 2] *= 2
    return np.ascontiguousarray(basis)
