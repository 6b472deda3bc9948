"""Quantises a matrix of floats at load, into GGUF's simplest encodings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from plait.frontends.weights.matrices import Matrix
from plait.ir import F32, Array
from plait.ops.encodings import BYTE, HALF, ggml_encodings

_BLOCK = 32
# Weights at a time, which then stay in the cache.
_PIECE = 1 << 16


def quantised(matrix: Matrix, precision: str) -> Matrix:
    """One that is quantised already, or whose rows are not whole blocks, stays as it is."""
    rows, width = matrix.shape
    if precision not in _METHODS or matrix.encoding or width % _BLOCK:
        return matrix
    name, method = _METHODS[precision]
    encoding = ggml_encodings()[name]
    stored = np.empty((rows, width // _BLOCK * encoding.size), BYTE)
    (scales, words), step = encoding.split(stored), max(_PIECE // width, 1)
    for part in (slice(top, top + step) for top in range(0, rows, step)):
        blocks = matrix.stored[part].astype(F32, order="C").reshape(-1, width // _BLOCK, _BLOCK)
        with np.errstate(all="ignore"):
            scale, levels = method(blocks)
        scales[part], words[part] = scale.astype(np.float16).view(HALF), levels.view(words.dtype)
    return Matrix(stored, encoding)


def _eight_bits(blocks: Array) -> tuple[Array, Array]:
    scale = np.abs(blocks).max(-1, keepdims=True) / 127
    return scale, np.rint(blocks / np.where(scale, scale, 1)).astype(np.int8)


def _four_bits(blocks: Array) -> tuple[Array, Array]:
    """The largest weight takes the level -8. The scale is then fitted by least squares."""
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -8
    levels = np.minimum(np.rint(blocks / np.where(step, step, 1)), 7)
    dot = partial(np.einsum, "...i,...i")
    scale = dot(levels, blocks) / np.maximum(dot(levels, levels), 1)
    nibbles = (levels + 8).astype(BYTE)
    return scale[..., None], nibbles[..., : _BLOCK // 2] | nibbles[..., _BLOCK // 2 :] << 4


_METHODS: dict[str, tuple[str, Callable[[Array], tuple[Array, Array]]]] = {
    "int8": ("Q8_0", _eight_bits),
    "int4": ("Q4_0", _four_bits),
}
