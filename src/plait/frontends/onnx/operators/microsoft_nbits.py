"""ONNX Runtime's product with weights of a few bits each."""

from __future__ import annotations

import sys

import numpy as np

from plait import ops
from plait.frontends.common.movement import stack
from plait.frontends.onnx.operators.layers import matmul
from plait.frontends.onnx.operators.microsoft_layers import biased
from plait.frontends.onnx.operators.registry import NoLowering
from plait.frontends.onnx.operators.unschemed import lowers_microsoft
from plait.ir import F32, I32, Dim, DType, Op, Value
from plait.ops import Builder
from plait.ops.blocks import BlockMatMul
from plait.ops.encodings import BYTE, WORD, nbits_encoding

# The `accuracy_level` that lets the input be rounded to int8.
_INT8 = 4


class _Evaluator(Builder):
    """Folds constants of any size at once, and takes the intermediate ones with it when it goes."""

    def apply(self, op: Op, *inputs: Value) -> Value:
        (result,) = op.result_types(self.need, *(value.type for value in inputs))
        return self.fold(op, inputs, result, sys.maxsize) or super().apply(op, *inputs)


@lowers_microsoft("MatMulNBits")
def matmul_nbits(
    b: Builder,
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    group_index: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """2, 4 or 8 bits, without `g_idx` or prepacking.

    With `accuracy_level` 4 and whole blocks of 4 or 8 bits, constant weights stay packed, and the
    input is rounded to int8 by block. Otherwise they become floats at load.
    """
    if bits not in (2, 4, 8):
        raise NoLowering(f"weights of {bits} bits have no lowering")
    if group_index or weight_prepacked:
        raise NoLowering("g_idx and prepacked weights have no lowering")
    b.need.that(min(K, N) > 0, f"K and N must be positive, found {K} and {N}")
    valid = block_size >= 16 and block_size.bit_count() == 1
    b.need.that(valid, f"expected a block size that is a power of 2 from 16, found {block_size}")
    b.need.kind("f", x.type, scales.type)
    blocks = -(-K // block_size)
    constant = all(part.data is not None for part in (packed, scales, zero_points) if part)
    work = _Evaluator() if constant else b
    work.sources = b.sources

    def per_block(name: str, values: Value) -> Value:
        return _in_rows(work, name, values, N, blocks, 1)

    def unpacked(name: str, octets: Value, count: int) -> Value:
        b.need.that(octets.dtype == np.uint8, f"expected {name} of uint8, found {octets.dtype}")
        octets = _in_rows(work, name, octets, N, -(-count * bits // 8))
        return work.apply(ops.Slice(1, 0, count), _digits(work, octets, bits, x.dtype))

    points_are_levels = not zero_points or zero_points.dtype == BYTE
    is_packable = constant and bits > 2 and K % block_size == 0 and points_are_levels
    if accuracy_level == _INT8 and is_packable and x.dtype == scales.dtype == F32:
        b.need.that(packed.dtype == BYTE, f"expected B of uint8, found {packed.dtype}")
        words = _in_rows(work, "B", packed, N, blocks, block_size * bits // 8).data
        assert words is not None
        segments = [per_block("scales", scales), b.constant(np.ascontiguousarray(words).view(WORD))]
        if zero_points:
            points = per_block("zero_points", unpacked("zero_points", zero_points, blocks))
            segments.append(work.cast(points, BYTE))
        op = BlockMatMul(nbits_encoding(bits, block_size, bool(zero_points)))
        return biased(b, b.apply(op, x, *segments), bias)

    centre: Value | float = 2 ** (bits - 1)
    if zero_points:
        floats = zero_points.dtype == x.dtype
        points = zero_points if floats else unpacked("zero_points", zero_points, blocks)
        centre = per_block("zero_points", points)
    levels = work.reshape(unpacked("B", packed, blocks * block_size), (N, blocks, block_size))
    with work.active():
        weights = (levels - centre) * per_block("scales", scales)
    weights = work.reshape(weights, (N, blocks * block_size))
    weights = weights if K % block_size == 0 else work.apply(ops.Slice(1, 0, K), weights)
    return biased(b, matmul(b, x, work.transpose_matrices(weights)), bias)


def _in_rows(b: Builder, name: str, x: Value, *shape: Dim) -> Value:
    """Older files store these inputs flat, so only the number of elements is held to."""
    size = x.type.with_shape(shape).size
    b.need.equal(size, x.type.size, f"expected {{}} elements in {name}, found {{}}")
    return b.reshape(x, shape)


def _digits(b: Builder, octets: Value, bits: int, dtype: DType) -> Value:
    """The numbers packed in each row of bytes, lowest bits first.

    No step has more elements than its inputs, so weights that become constant later still fold.
    """
    rows, count = octets.shape
    indices = b.cast(octets, I32)
    tables = [np.arange(256) >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    digits = [b.apply(ops.Gather(0), b.constant(table, dtype), indices) for table in tables]
    return b.reshape(stack(b, digits, 2), (rows, count * len(digits)))
