"""ONNX Runtime's block-quantised weights, as the segments of an encoding or as numbers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from plait import ops
from plait.frontends.common.movement import stack
from plait.ir import F32, I32, Array, Dim, DType, TensorType, Value, elements
from plait.ops import Builder
from plait.ops.encodings import BYTE, HALF, WORD, Encoding, nbits_encoding

# Kernels are unrolled over a block. ONNX Runtime's own take none larger.
_LARGEST_BLOCK = 256


class Packed(NamedTuple):
    encoding: Encoding
    segments: Sequence[Value]


# A backend knows tied weights by their values, so all readers of a constant must get the same.
_PACKED: WeakKeyDictionary[Value, dict[Hashable, Packed]] = WeakKeyDictionary()


def packed(
    levels: Value, scales: Value, zero_points: Value | None, rows: int, bits: int, block: int
) -> Packed | None:
    """None if they cannot stay packed. Their sizes must have been checked."""
    parts = [_unreshaped(part) for part in (levels, scales, zero_points) if part]
    arrays = [part.data for part in parts if part.data is not None]
    fits = block <= _LARGEST_BLOCK and scales.dtype.itemsize <= F32.itemsize
    if len(arrays) < len(parts) or not fits or not all(array.size for array in arrays):
        return None
    known = _PACKED.setdefault(parts[0], {})
    if (key := (*parts[1:], rows, bits, block)) not in known:
        known[key] = _encoded(bits, block, *(array.reshape(rows, -1) for array in arrays))
    return known[key]


def _unreshaped(x: Value) -> Value:
    while x.node and isinstance(x.op, ops.Reshape):
        (x,) = x.node.inputs
    return x


def _encoded(
    bits: int, block: int, levels: Array, scales: Array, points: Array | None = None
) -> Packed:
    (rows, blocks), scales = scales.shape, scales.astype(F32, copy=False)
    if levels.dtype != BYTE:
        # Of int4 or uint4, whose zero point is 0 unless it is given.
        points = _unsigned(np.zeros(scales.shape, levels.dtype) if points is None else points)
        nibbles = _filled(_unsigned(levels), blocks * block)
        levels = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    elif points is not None and points.dtype == BYTE:
        digits = points[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        points = digits.reshape(rows, -1)[:, :blocks]
    words = np.ascontiguousarray(_filled(levels, blocks * block * bits // 8)).view(WORD)
    with np.errstate(all="ignore"):
        # Those of a float16 model have been widened by now.
        halves = scales.astype(np.float16)
        arrays = [halves.view(HALF) if (halves == scales).all() else scales, words]
        if points is not None and (points != 1 << bits - 1).any():
            arrays.append(points if points.dtype == BYTE else -points.astype(F32) * scales)
    scale, _, *point = (array.dtype for array in arrays)
    parts = [array.reshape(rows, blocks, -1) for array in arrays]
    segments = [Value(TensorType(part.dtype, part.shape), data=part) for part in parts]
    return Packed(nbits_encoding(bits, block, bool(point), scale, *point), segments)


def _unsigned(nibbles: Array) -> Array:
    lowest, _ = elements.integer_range(nibbles.dtype)
    return (nibbles.astype(np.int8) - np.int8(lowest)).view(BYTE)


def _filled(rows: Array, length: int) -> Array:
    missing = length - rows.shape[1]
    return np.pad(rows, [(0, 0), (0, missing)]) if missing else rows


def check_block_size(b: Builder, size: int) -> None:
    valid = size >= 16 and size.bit_count() == 1
    b.need.that(valid, f"expected a block size that is a power of 2 from 16, found {size}")


def check_size(b: Builder, name: str, x: Value, size: Dim, dtype: DType | None = None) -> None:
    """Older files store these inputs flat, so only the number of elements is held to."""
    b.need.that(dtype is None or x.dtype == dtype, f"expected {name} of {dtype}, found {x.dtype}")
    b.need.equal(size, x.type.size, f"expected {{}} elements in {name}, found {{}}")


def looked_up(b: Builder, octets: Value, tables: Sequence[Array], dtype: DType) -> Value:
    """Each byte of the last axis becomes its entry in each of the tables.

    No step has more elements than its inputs, so weights that become constant later still fold.
    """
    *outer, count = octets.shape
    indices = b.cast(octets, I32)
    entries = [b.apply(ops.Gather(0), b.constant(table, dtype), indices) for table in tables]
    return b.reshape(stack(b, entries, octets.rank), (*outer, count * len(entries)))


def unpacked(b: Builder, octets: Value, bits: int, count: Dim, dtype: DType) -> Value:
    """The first `count` numbers that are packed along the last axis, lowest bits first."""
    tables = [np.arange(256) >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return cut(b, looked_up(b, octets, tables, dtype), octets.rank - 1, count)


def cut(b: Builder, x: Value, axis: int, length: Dim) -> Value:
    """Without what fills up the last block."""
    return x if x.shape[axis] == length else b.apply(ops.Slice(axis, 0, length), x)
