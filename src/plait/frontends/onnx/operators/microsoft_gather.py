"""ONNX Runtime's look-up in a block-quantised table."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from plait import ops
from plait.frontends.onnx.operators import nbits_weights
from plait.frontends.onnx.operators.nbits_weights import check_block_size, cut, unpacked
from plait.frontends.onnx.operators.operands import shaped
from plait.frontends.onnx.operators.unschemed import lowers_microsoft
from plait.ir import F32, I64, Dim, Value, dims, elements
from plait.ops import Builder
from plait.ops.blocks import BlockGather
from plait.ops.conversion import widened
from plait.ops.encodings import BYTE
from plait.ops.integer import in_blocks

_NIBBLES = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)


@lowers_microsoft("GatherBlockQuantized")
def gather_block_quantized(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only what is gathered is dequantised. As specified, an index out of range gives zeros."""
    b.need.kind("i", indices.type)
    b.need.kind("f", scales.type)
    at, along = (b.need.axis(axis, data.rank) for axis in (gather_axis, quantize_axis))
    is_float = elements.is_storage_only(data.dtype) and elements.kind(data.dtype) == "f"
    per_element = 1 if is_float else _levels_per_element(b, data, bits, at, along)
    length = data.shape[along] * per_element
    if is_float and block_size == 0:
        blocks: Dim = 1
    else:
        check_block_size(b, block_size)
        blocks = dims.ceil_div(length, block_size)
    _check_shapes(b, data, scales, zero_points, along, blocks, per_element)

    size, indices = b.extents(data.shape[at]), b.cast(indices, I64)
    positions = b.where(indices < 0, indices + size, indices)
    is_inside = (positions >= 0) & (positions < size)
    positions = b.where(is_inside, positions, 0)

    rows, table = data.shape[0], None
    if (data.rank, at, along) == (2, 0, 1) and not is_float and isinstance(rows, int):
        table = nbits_weights.packed(data, scales, zero_points, rows, bits, block_size)
    if table:
        flat = b.reshape(positions, (positions.type.size,))
        y = b.apply(BlockGather(table.encoding), flat, *table.segments)
        y = cut(b, b.reshape(y, (*indices.shape, y.shape[1])), indices.rank, length)
    else:
        y = _gathered(b, data, positions, scales, zero_points, at, along, block_size, per_element)
    others = (axis for axis in range(y.rank) if not at <= axis < at + indices.rank)
    return b.cast(b.where(b.unsqueeze(is_inside, *others), y, 0), scales.dtype)


def _levels_per_element(b: Builder, data: Value, bits: int, at: int, along: int) -> int:
    b.need.that(data.dtype in (BYTE, *_NIBBLES), f"cannot dequantise {data.dtype}")
    allowed = (2, 4, 8) if data.dtype == BYTE else (4,)
    b.need.that(bits in allowed, f"{data.dtype} cannot hold levels of {bits} bits")
    if data.dtype != BYTE or bits == 8:
        return 1
    complaint = "packed bytes must be quantised along their last axis, and gathered along another"
    b.need.that(at != along == data.rank - 1, complaint)
    return 8 // bits


def _check_shapes(
    b: Builder,
    data: Value,
    scales: Value,
    zero_points: Value | None,
    along: int,
    blocks: Dim,
    per_element: int,
) -> None:
    shape: list[Dim | None] = list(data.shape)
    is_float = elements.kind(data.dtype) == "f"
    if is_float and scales.rank == data.rank:  # Its scales may be broadcast.
        shape = [1 if own == 1 else size for size, own in zip(shape, scales.shape, strict=True)]
    shape[along] = blocks
    shaped(b, "scales", scales, *shape)
    if zero_points:
        fits = zero_points.dtype == data.dtype and not is_float
        b.need.that(fits, f"data of {data.dtype} cannot have zero points of {zero_points.dtype}")
        shape[along] = dims.ceil_div(blocks, per_element)
        shaped(b, "zero_points", zero_points, *shape)


def _gathered(
    b: Builder,
    data: Value,
    positions: Value,
    scales: Value,
    zero_points: Value | None,
    at: int,
    along: int,
    block: int,
    per_element: int,
) -> Value:
    """Along any axes, as float32. A `block` of 0 is the whole axis."""
    bits = 8 // per_element

    def numbers(x: Value, picks: Value, count: Dim) -> Value:
        found = b.apply(ops.Gather(at), x, picks)
        if x.dtype == BYTE and per_element > 1:
            return unpacked(b, found, bits, count, F32)
        return b.cast(widened(b, found), F32)

    length, blocks = data.shape[along] * per_element, scales.shape[along]
    levels = numbers(data, positions, length)
    if at == along and block:
        positions = positions / block
    elif at == along or scales.shape[at] == 1:
        positions = positions * 0
    factors = numbers(scales, positions, blocks)
    centre = b.constant(1 << bits - 1 if data.dtype == BYTE else 0, F32)
    centre = numbers(zero_points, positions, blocks) if zero_points else centre
    if at == along or not block:
        return (levels - centre) * factors
    axis = along if along < at else along + positions.rank - 1
    centre = b.unsqueeze(centre, axis + 1) if zero_points else centre
    y = (in_blocks(b, levels, axis, block) - centre) * b.unsqueeze(factors, axis + 1)
    merged = *y.shape[:axis], y.shape[axis] * block, *y.shape[axis + 2 :]
    return cut(b, b.reshape(y, merged), axis, length)
