"""GGUF's block formats. Each block is a row of bytes, which holds its own scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from plait import ops
from plait.frontends.onnx.files import element_type
from plait.frontends.onnx.operators.registry import NoLowering, lowers
from plait.ir import F32, I32, Array, Dim, Value
from plait.ops import Builder
from plait.ops.conversion import BitCast, widened
from plait.ops.elementwise import Shift

_BLOCK = 32
# What the 16 codes of the two non-linear formats stand for.
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_SIZES = (0, 1, 2, 3, 4, 6, 8, 12)
_FP4_LEVELS = (*_FP4_SIZES, *(-size for size in _FP4_SIZES))


class _Fields:
    """Reads the fields of all blocks at once, from first to last."""

    def __init__(self, b: Builder, blocks: Value) -> None:
        self.b, self._blocks, self._position = b, blocks, 0
        self._count: Dim = blocks.shape[0]

    def take(self, count: int) -> Value:
        field = self.b.apply(ops.Slice(1, self._position, count), self._blocks)
        self._position += count
        return field

    def half(self) -> Value:
        b = self.b
        low, high = (b.cast(self.take(1), np.dtype(np.uint16)) for _ in range(2))
        return widened(b, b.apply(BitCast(np.dtype(np.float16)), low + high * 256))

    def nibbles(self) -> Value:
        """The low halves of 16 bytes, and then the high ones."""
        return self._codes((1, 16), np.array([[0], [4]]), mask=15)

    def flags(self) -> Value:
        """The 32 bits of four bytes."""
        return self._codes((4, 1), np.arange(8), mask=1)

    def _codes(self, shape: tuple[int, int], shifts: Array, mask: int) -> Value:
        b = self.b
        field = b.reshape(b.cast(self.take(math.prod(shape)), I32), (self._count, *shape))
        shifted = b.apply(Shift(left=False), field, b.constant(shifts, I32))
        return b.reshape(shifted & mask, (self._count, _BLOCK))


def _linear(fields: _Fields, *, bits: int, has_minimum: bool) -> Value:
    b, scale = fields.b, fields.half()
    minimum = fields.half() if has_minimum else None
    codes = fields.flags() * 16 + fields.nibbles() if bits == 5 else fields.nibbles()
    if minimum:
        return b.cast(codes, F32) * scale + minimum
    return b.cast(codes - (1 << bits - 1), F32) * scale


def _signed_bytes(fields: _Fields, *, unused: int) -> Value:
    b, scale = fields.b, fields.half()
    fields.take(unused)
    return b.cast(b.cast(fields.take(_BLOCK), np.dtype(np.int8)), F32) * scale


def _levels(fields: _Fields, scale: Value, levels: Sequence[int]) -> Value:
    b = fields.b
    return b.apply(ops.Gather(0), b.constant(levels, F32), fields.nibbles()) * scale


def _iq4(fields: _Fields) -> Value:
    return _levels(fields, fields.half(), _IQ4_LEVELS)


def _mxfp4(fields: _Fields) -> Value:
    b = fields.b
    powers = b.constant(2.0 ** np.arange(-128, 128), F32)
    return _levels(fields, b.apply(ops.Gather(0), powers, b.cast(fields.take(1), I32)), _FP4_LEVELS)


# The bytes of a block, and how to read them.
_FORMATS: dict[str, tuple[int, Callable[[_Fields], Value]]] = {
    "gguf:q4_0": (18, partial(_linear, bits=4, has_minimum=False)),
    "gguf:q4_1": (20, partial(_linear, bits=4, has_minimum=True)),
    "gguf:q5_0": (22, partial(_linear, bits=5, has_minimum=False)),
    "gguf:q5_1": (24, partial(_linear, bits=5, has_minimum=True)),
    "gguf:q8_0": (34, partial(_signed_bytes, unused=0)),
    "gguf:q8_1": (36, partial(_signed_bytes, unused=2)),
    "gguf:iq4_nl": (18, _iq4),
    "gguf:mxfp4": (17, _mxfp4),
}


@lowers("DequantizePacked")
def dequantize_packed(
    b: Builder, x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    """The formats with blocks of 32 elements. The others are left to `onnx.reference`."""
    if format not in _FORMATS:
        raise NoLowering(f"the format {format!r} has no lowering")
    block_bytes, decode = _FORMATS[format]
    b.need.that(x.dtype == np.uint8 and x.rank == 1, f"expected a vector of bytes, found {x.type}")
    whole = min(shape, default=-1) >= 0 and shape[-1] % _BLOCK == 0
    b.need.that(whole, f"the shape {list(shape)} is not made of rows of blocks of {_BLOCK}")
    count = math.prod(shape) // _BLOCK
    b.need.equal(count * block_bytes, x.shape[0], "expected {} bytes, found {}")
    y = decode(_Fields(b, b.reshape(x, (count, block_bytes))))
    return b.cast(b.reshape(y, shape), element_type(output_dtype))
