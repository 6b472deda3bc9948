"""Lowers the ops on block-quantised and 16-bit weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait.backends.cpu.kernels import block_gemm
from plait.backends.cpu.kernels.superblock import word_order, zero_of
from plait.backends.cpu.kernels.tiling import QUANTISED_VECTORS, quantised_tiling
from plait.backends.cpu.lowering.gemm import add_gemm
from plait.backends.cpu.lowering.rules import float32_only, lowers
from plait.backends.cpu.lowering.schedule import Schedule
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.cpu.memory import pack
from plait.backends.tensor import Tensor
from plait.ir import I32, Array, Node, Value, dims
from plait.ops.blocks import BlockGather, BlockMatMul, WideningMatMul
from plait.ops.encodings import BYTE, Encoding
from plait.support.host_memory import unload

# In bytes. So much of a file is resident beside its packed copy.
_PACKED_AT_ONCE = 16 << 20


def unfit_weights(node: Node) -> str | None:
    is_constant = all(segment.data is not None for segment in node.inputs[1:])
    return float32_only(node) if is_constant else "its weights are not constant"


@lowers(BlockMatMul, refusal=unfit_weights, takes_epilogue=True, packs_from=1)
def matmul(site: Site, op: BlockMatMul, x: Tensor, *segments: Value) -> Tensor:
    s, encoding = site.s, op.encoding
    *outer, columns = site.value.shape
    rows = dims.product(outer)
    result = site.result()
    if (out := result.out.reshaped((rows, columns))) is None:
        out = s.new(result.out.dtype, (rows, columns))
    s.add(
        block_gemm.block_gemm,
        out,
        _rounded(site, encoding, s.reshaped(x, (rows, x.shape[-1]))),
        packed_panels(s, encoding, segments),
        *(s.reshaped(operand, (rows, columns)) for operand in result.operands),
        pointwise_from=3,
        formula=result.formula,
        encoding=encoding,
        tiling=quantised_tiling(s.target, encoding.layout),
    )
    if out.buffer is not result.out.buffer:
        s.copy(result.out, s.reshaped(out, result.out.shape))
    return result.out


@lowers(BlockGather, refusal=unfit_weights, packs_from=1)
def gather(site: Site, op: BlockGather, indices: Tensor, *segments: Value) -> Tensor:
    out, grouped = site.new(), packed_panels(site.s, op.encoding, segments)
    groups, vectors, *rest = grouped.shape
    panels = site.s.reshaped(grouped, (groups * vectors, *rest))
    rows = segments[0].shape[0]
    site.s.add(block_gemm.block_gather, out, indices, panels, encoding=op.encoding, rows=rows)
    return out


@lowers(WideningMatMul, refusal=unfit_weights, takes_epilogue=True, packs_from=1)
def widening_matmul(site: Site, op: WideningMatMul, x: Tensor, bits: Value) -> Tensor:
    assert bits.data is not None
    s, result = site.s, site.result()
    # Most files hold the transpose. Either way, it is packed with no copy before.
    if (key := (op, bits)) not in s.packed:
        order = [0, 1] if bits.data.flags.c_contiguous else [1, 0]
        s.packed[key] = s.constant(bits.data.transpose(order)).transposed(order)
    x = x.resized(-1, bits.shape[0])
    add_gemm(s, result.formula, result.tensors, x, s.packed[key], 0, op.source)
    return result.out


def _rounded(site: Site, encoding: Encoding, x: Tensor) -> Tensor:
    """GEMMs that read the same rows share them."""
    s, block, (rows, depth) = site.s, encoding.layout.block, x.shape
    order, zero = word_order(encoding)[:16], zero_of(encoding)
    if (key := (site.fixer, x, block, order, zero)) not in s.packed:
        s.packed[key] = s.new(I32, (rows, depth // block, block_gemm.activation_words(block)))
        blocks = s.with_innermost(x, 1).split(1, depth // block, block)
        s.add(block_gemm.round_blocks, s.packed[key], blocks, order=order, zero=zero)
    return s.packed[key]


def packed_panels(s: Schedule, encoding: Encoding, segments: Sequence[Value]) -> Tensor:
    """[groups, vectors, superblocks, bytes]"""
    if (key := (encoding, *segments)) in s.packed:
        return s.packed[key]
    lanes, vectors = s.target.lanes, QUANTISED_VECTORS
    matrices = [
        [x.data for x in each if x.data is not None] for each in encoding.matrices(segments)
    ]
    rows, count = sum(len(first) for first, *_ in matrices), matrices[0][0].shape[1]
    groups, size = -(-rows // (lanes * vectors)), encoding.size * lanes
    panels = s.packed[key] = s.new_constant(BYTE, (groups, vectors, count, size))
    memory = panels.array()
    assert memory is not None
    memory = memory.reshape(groups * vectors, count, size)
    memory[rows // lanes :] = 0
    record = [("", part.dtype, (part.length, lanes)) for part in encoding.layout.segments]
    records = memory.view(record)[..., 0]
    by_row = [np.moveaxis(records[name], -1, 1) for name in records.dtype.names or ()]
    top, step = 0, max(_PACKED_AT_ONCE // max(count * size, 1), 1) * lanes
    for arrays in matrices:
        for start in range(0, len(arrays[0]), step):
            pieces = [array[start : start + step] for array in arrays]
            for target, piece in zip(by_row, pieces, strict=True):
                _interleave(target, top + start, piece)
            for piece in pieces:
                unload(piece)
        top += len(arrays[0])
    return panels


def _interleave(panels: Array, top: int, rows: Array) -> None:
    """Into [panels, lanes, ...], from the row numbered `top` on."""
    lanes, end = panels.shape[1], top + len(rows)
    first, last = -(-top // lanes), end // lanes
    if first < last:
        whole = panels[first:last]
        pack(whole, rows[first * lanes - top : last * lanes - top].reshape(whole.shape))
    for row in {*range(top, min(first * lanes, end)), *range(max(last * lanes, top), end)}:
        panels[divmod(row, lanes)] = rows[row - top]
