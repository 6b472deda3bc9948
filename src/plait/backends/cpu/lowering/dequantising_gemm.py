"""Lowers the GEMM of float32 activations and block-quantised weights."""

from __future__ import annotations

from plait.backends.cpu.kernels.dequantising_gemm import dequantising_gemm
from plait.backends.cpu.kernels.tiling import tallest
from plait.backends.cpu.lowering.blocks import packed_panels, unfit_weights
from plait.backends.cpu.lowering.rules import lowers
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.tensor import Tensor
from plait.ir import Value, dims
from plait.ops.blocks import DequantisingMatMul


@lowers(DequantisingMatMul, refusal=unfit_weights, takes_epilogue=True, packs_from=1)
def matmul(site: Site, op: DequantisingMatMul, x: Tensor, *segments: Value) -> Tensor:
    s, result = site.s, site.result()
    grouped = packed_panels(s, op.encoding, segments)
    groups, vectors, superblocks, size = grouped.shape
    rows, depth = dims.product(x.shape[:-1]), superblocks * op.encoding.superblock
    shape = rows, site.value.shape[-1]
    out = result.out.reshaped(shape) or s.new(result.out.dtype, shape)
    s.add(
        dequantising_gemm,
        out,
        s.with_innermost(s.reshaped(x.resized(-1, depth), (rows, depth)), 1),
        s.reshaped(grouped, (groups * vectors, superblocks, size)),
        *(s.reshaped(operand, shape) for operand in result.operands),
        pointwise_from=3,
        formula=result.formula,
        encoding=op.encoding,
        tiling=tallest(s.target, s.target.registers // 8),
    )
    if out.buffer is not result.out.buffer:
        s.copy(result.out, s.reshaped(out, result.out.shape))
    return result.out
