"""The basis of the discrete Fourier transform, which makes it a matrix product."""

from __future__ import annotations

import math

import numpy as np

from plait import ops
from plait.frontends.common.positions import positions
from plait.ir import F32, F64, Array, Dim, DType, Value
from plait.ops import Builder
from plait.ops.elementwise import Mod


def constant_basis(n: int, parts: int, inverse: bool, onesided: bool, dtype: DType) -> Array:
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


def computed_basis(b: Builder, rows: Dim, columns: Dim, length: int) -> list[Value]:
    """The real and imaginary parts of exp(-2 pi i row column / length), for any sizes."""
    products = positions(b, rows, 0, 2) * b.apply(ops.Iota(columns))
    turns = b.cast(b.elementwise(Mod(floored=False), products, length), F64)
    angles = turns * (-2 * math.pi / length)
    return [b.cast(b.apply(function, angles), F32) for function in (ops.Cos(), ops.Sin())]
