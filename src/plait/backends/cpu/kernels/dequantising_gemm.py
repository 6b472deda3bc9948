"""GEMV and GEMM of float32 activations and block-quantised weights.

One row dequantises the weights in registers. Several rows share a slab of them in scratch, which
the float GEMM's micro-kernel reads. Both add the same products in the same order, so a row's result
does not depend on the rows that are with it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from plait.backends.cpu.dsl import LINE, Expr, Index, Kernel, View
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import Epilogue, instruction_count
from plait.backends.cpu.kernels.gemm import TileWriter, micro_kernel
from plait.backends.cpu.kernels.superblock import Superblock, float_weights
from plait.backends.cpu.kernels.tiling import Tiling, block_height
from plait.ir import dims
from plait.ops.encodings import Encoding

# An item's panels. A sum waits for its last addition, so the GEMV needs this many to stay busy.
_PANELS = 4
# For a few rows a slab is so many floats, and stays in L1. For more it is so deep that the sums'
# way through memory does not show.
_FEW_ROWS, _SMALL_SLAB, _DEEP_SLAB = 12, 4096, 512


def slab_superblocks(rows: int, superblocks: int, superblock: int, width: int) -> int:
    depth = _SMALL_SLAB // width if rows <= _FEW_ROWS else _DEEP_SLAB
    slabs = -(-superblocks // max(depth // superblock, 1))
    return -(-superblocks // slabs)


def dequantising_gemm(
    k: Kernel,
    out: View,
    x: View,
    panels: View,
    *operands: View,
    formula: Formula,
    encoding: Encoding,
    tiling: Tiling,
) -> None:
    """out = formula(x @ weights.T, *operands).

    x:      [rows, depth]
    panels: [panels, superblocks, bytes], each one vector wide
    """
    (row_count, columns), depth = out.shape, x.shape[1]
    panel_count, superblocks, size = dims.known(panels.shape)
    length, width, sides = encoding.superblock, _PANELS * k.lanes, _PANELS // tiling.vectors
    items, l2 = dims.ceil_div(columns, width), k.target.l2_bytes
    slab = dims.call(slab_superblocks, row_count, superblocks, length, width)
    height = dims.call(
        block_height, row_count, slab * length, columns, items, tiling.rows, k.threads, l2
    )
    decoded = k.scratch(sides, slab * length, tiling.vectors * k.lanes)
    sums = k.scratch(height, width)

    def weights(own: Sequence[View], number: Index) -> Iterator[tuple[Index, int, list[Expr]]]:
        # The next item's panels follow these, and are fetched as one stream.
        upcoming = own[0].offset((number + superblocks) * (_PANELS * size)).opaque()
        for line in range(0, _PANELS * size, LINE):
            upcoming.offset(line).prefetch()
        found = [Superblock(k, encoding, panel.at(number).opaque()) for panel in own]
        return float_weights(k, encoding, found)

    def gemv(own: Sequence[View]) -> None:
        acc = k.tile(1, _PANELS)
        for number in k.range(superblocks):
            row = x.at(0).starting(number * length).opaque()
            for run, i, vectors in weights(own, number):
                activation = k.splat(row.starting(run)[i])
                for j, vector in enumerate(vectors):
                    acc[0, j] = k.fma(activation, vector, acc[0, j])
        acc.store(sums)

    def decode(own: Sequence[View], start: Index, stop: Index) -> None:
        for number in k.range(start, stop):
            lines = [decoded.at(n).starting((number - start) * length) for n in range(sides)]
            lines = [side.opaque() for side in lines]
            for run, i, vectors in weights(own, number):
                for j, vector in enumerate(vectors):
                    side, column = divmod(j, tiling.vectors)
                    lines[side].starting(run).store(i, column * k.lanes, value=vector)

    def gemm(own: Sequence[View], first: Index, end: Index) -> None:
        for row in k.range(end - first):
            k.tile(1, _PANELS).store(sums.starting(row))
        for number in k.range(dims.ceil_div(superblocks, slab)):
            start, stop = k.block(number, slab, superblocks)
            decode(own, start, stop)
            for side in k.range(sides):
                for top, rows in k.runs(first, end, tiling.heights(row_count)):
                    kept = sums.starting(top - first, side * tiling.vectors * k.lanes).opaque()
                    lines = [x.at(top + i).part(start * length, stop * length) for i in range(rows)]
                    acc = k.tile(rows, tiling.vectors)
                    acc.load(kept)
                    micro_kernel(k, acc, lines, decoded.at(side))
                    acc.store(kept)

    # To dequantise costs about as much as three rows.
    cycles = (dims.minimum(height, row_count) + 3) * _PANELS * depth // 2
    flops = 2 * depth + instruction_count(formula), *out.shape
    for part, item in k.work(dims.ceil_div(row_count, height), items, cycles=cycles, flops=flops):
        first, end = k.block(part, height, row_count)
        # Past the last panel it is read again, for sums that are not written.
        own = [panels.at(k.minimum(item * _PANELS + j, panel_count - 1)) for j in range(_PANELS)]
        is_lone = row_count == 1 if isinstance(row_count, int) else k.lift(row_count) == 1
        for lone in k.branch(is_lone):
            if lone:
                gemv(own)
            else:
                gemm(own, first, end)
        finish = Epilogue(formula, out, operands).starting(0, item * width)
        left = None if columns % width == 0 else columns - item * width
        TileWriter(k, finish, Tiling(1, _PANELS), left).from_memory(sums, first, end)
