"""ONNX Runtime's product with weights of a few bits each."""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.frontends.onnx.operators import nbits_weights
from plait.frontends.onnx.operators.layers import matmul
from plait.frontends.onnx.operators.microsoft_layers import biased
from plait.frontends.onnx.operators.nbits_weights import check_block_size, check_size, cut, unpacked
from plait.frontends.onnx.operators.registry import NoLowering
from plait.frontends.onnx.operators.unschemed import lowers_microsoft
from plait.ir import F32, Value
from plait.ops import Builder
from plait.ops.blocks import BlockMatMul, DequantisingMatMul
from plait.ops.encodings import BYTE
from plait.ops.evaluator import builder_for

# The `accuracy_level` that lets the input be rounded to int8.
_INT8 = 4


@lowers_microsoft("MatMulNBits")
def matmul_nbits(
    b: Builder,
    x: Value,
    levels: Value,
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
    """2, 4 or 8 bits, without prepacking or an uneven `g_idx`. Constant weights stay packed.

    With `accuracy_level` 4 the input is rounded to int8 by block, unless there is a `g_idx` or the
    zero points are floats.
    """
    if bits not in (2, 4, 8):
        raise NoLowering(f"weights of {bits} bits have no lowering")
    if weight_prepacked:
        raise NoLowering("prepacked weights have no lowering")
    b.need.that(min(K, N) > 0, f"K and N must be positive, found {K} and {N}")
    check_block_size(b, block_size)
    b.need.kind("f", x.type, scales.type)
    b.need.that(x.rank > 0 and x.dtype == scales.dtype, f"cannot scale {x.type} by {scales.type}")
    b.need.equal(x.shape[-1], K, "the inner sizes of a product differ: {} and {}")
    blocks = -(-K // block_size)
    points_are_floats = zero_points is not None and zero_points.dtype == x.dtype
    if zero_points and points_are_floats:
        check_size(b, "zero_points", zero_points, N * blocks)
    elif zero_points:
        check_size(b, "zero_points", zero_points, N * -(-blocks * bits // 8), BYTE)
    check_size(b, "B", levels, N * blocks * block_size * bits // 8, BYTE)
    check_size(b, "scales", scales, N * blocks)
    if group_index:
        x, levels = _in_group_order(b, x, levels, group_index, (N, K), block_size, bits)

    weights = nbits_weights.packed(levels, scales, zero_points, N, bits, block_size)
    if weights is None:
        work = builder_for(b, levels, scales, zero_points)
        floats = _floats(work, levels, scales, zero_points, (N, blocks, block_size), bits)
        return biased(b, matmul(b, x, work.transpose_matrices(cut(work, floats, 1, K))), bias)
    rows = b.cast(x if x.rank > 1 else b.unsqueeze(x, 0), F32)
    if missing := -K % block_size:
        none = (0,) * rows.rank
        rows = b.apply(ops.Pad(none, (*none[1:], missing)), rows, b.constant(0, F32))
    rounds = accuracy_level == _INT8 and not points_are_floats and not group_index
    kind = BlockMatMul if rounds else DequantisingMatMul
    y = b.apply(kind(weights.encoding), rows, *weights.segments)
    return biased(b, b.cast(b.reshape(y, (*x.shape[:-1], N)), x.dtype), bias)


def _in_group_order(
    b: Builder,
    x: Value,
    levels: Value,
    group_index: Value,
    shape: tuple[int, int],
    block: int,
    bits: int,
) -> tuple[Value, Value]:
    """GPTQ may scatter a block over the depth. Sorting both operands brings it together again."""
    rows, depth = shape
    if group_index.data is None or levels.data is None:
        raise NoLowering("g_idx has no lowering unless it and the weights are constant")
    b.need.kind("i", group_index.type)
    groups = group_index.data.ravel()[:depth]
    if not np.array_equal(np.sort(groups), np.arange(depth) // block):
        raise NoLowering("a g_idx whose groups are not whole blocks has no lowering")
    if (groups[:-1] <= groups[1:]).all():
        return x, levels
    order = np.argsort(groups, kind="stable")
    planes = np.unpackbits(levels.data.reshape(rows, -1), axis=1, bitorder="little")
    planes = planes.reshape(rows, -1, bits)
    planes[:, :depth] = planes[:, order]
    octets = np.packbits(planes.reshape(rows, -1), axis=1, bitorder="little")
    return b.apply(ops.Gather(x.rank - 1), x, b.constant(order)), b.constant(octets)


def _floats(
    b: Builder,
    levels: Value,
    scales: Value,
    zero_points: Value | None,
    shape: tuple[int, int, int],
    bits: int,
) -> Value:
    """[rows, blocks * block], for a `shape` of those three."""
    rows, blocks, block = shape

    def numbers(octets: Value, count: int) -> Value:
        in_rows = b.reshape(octets, (rows, -(-count * bits // 8)))
        return unpacked(b, in_rows, bits, count, scales.dtype)

    centre: Value | float = 2 ** (bits - 1)
    if zero_points:
        points = numbers(zero_points, blocks) if zero_points.dtype == BYTE else zero_points
        centre = b.reshape(points, (rows, blocks, 1))
    with b.active():
        centred = b.reshape(numbers(levels, blocks * block), shape) - centre
        return b.reshape(centred * b.reshape(scales, (rows, blocks, 1)), (rows, blocks * block))
