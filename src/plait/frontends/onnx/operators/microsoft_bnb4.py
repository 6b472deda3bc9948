"""ONNX Runtime's product with the 4-bit weights of bitsandbytes, which index a table of floats."""

from __future__ import annotations

import numpy as np

from plait.frontends.onnx.operators.layers import matmul
from plait.frontends.onnx.operators.nbits_weights import (
    check_block_size,
    check_size,
    cut,
    looked_up,
)
from plait.frontends.onnx.operators.unschemed import lowers_microsoft
from plait.ir import Value
from plait.ops import Builder
from plait.ops.encodings import BYTE
from plait.ops.evaluator import builder_for
from plait.ops.integer import in_blocks

_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
# QLoRA's NormalFloat: quantiles of the normal distribution, scaled to end at ±1.
_NF4 = np.array([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
])  # fmt: skip


@lowers_microsoft("MatMulBnb4")
def matmul_bnb4(
    b: Builder,
    x: Value,
    codes: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """The weights become floats at load."""
    b.need.that(min(K, N) > 0, f"K and N must be positive, found {K} and {N}")
    b.need.that(quant_type in (0, 1), f"expected a quant_type of 0 or 1, found {quant_type}")
    check_block_size(b, block_size)
    b.need.kind("f", x.type, absmax.type)
    # Blocks run on from one row into the next.
    octets, blocks = -(-N * K // 2), -(-N * K // block_size)
    check_size(b, "B", codes, octets, BYTE)
    check_size(b, "absmax", absmax, blocks)
    table, work = _NF4 if quant_type else _FP4, builder_for(b, codes, absmax)
    high_then_low = np.repeat(table, 16), np.tile(table, 16)
    with work.active():
        levels = looked_up(work, work.reshape(codes, (octets,)), high_then_low, absmax.dtype)
        size = min(block_size, 2 * octets)
        scaled = in_blocks(work, levels, 0, size) * work.reshape(absmax, (blocks, 1))
    weights = work.reshape(cut(work, work.reshape(scaled, (blocks * size,)), 0, N * K), (N, K))
    return matmul(b, x, work.transpose_matrices(weights) if transB else weights)
