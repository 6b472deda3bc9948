"""The one product kernel, behind matrix products and all but depthwise convolutions.

A is read in place, through any strides, and its rows and its depth may each span several axes.
That makes a convolution a product too: its rows are pixels, and its depth is the window.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from plait.backends.cpu.dsl import LINE, Expr, Index, Kernel, Tile, View
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import Epilogue, instruction_count
from plait.backends.cpu.kernels.tiling import Tiling, block_height, slab_length
from plait.ir import F32, dims

# Epilogues longer than this are looped over a tile's rows, not repeated for each.
_INLINE_EPILOGUE = 6


def multiply(
    k: Kernel,
    acc: Tile,
    rows: Sequence[View],
    panel: View,
    depth: tuple[Index, ...],
    ahead: Callable[[], None] | None = None,
) -> None:
    """acc[i] += rows[i] @ panel, where `panel` has one row for each position in `depth`."""
    cursor = k.variable(0)
    *outer, inner = depth
    unroll = inner if isinstance(inner, int) and 0 < inner <= 3 else 1
    for index in k.indices(tuple(outer)):
        for start in k.range(0, inner, unroll):
            for p in range(unroll):
                line = panel.at(cursor.value)
                weights = [line.vector(j * k.lanes) for j in range(acc.vectors)]
                if ahead:
                    ahead()
                for i, row in enumerate(rows):
                    x = k.splat(row.at(*index).starting(start)[p])
                    for j, weight in enumerate(weights):
                        acc[i, j] = k.fma(x, weight, acc[i, j])
                cursor.value += 1


def product(
    k: Kernel,
    out: View,
    a: View,
    panels: View,
    *operands: View,
    formula: Formula,
    tiling: Tiling,
) -> None:
    """out = formula(a @ b, *operands), with b cut into panels as wide as the tile.

    out and operands: [*batch, *rows, columns]
    a:                [*batch, *rows, *depth]
    panels:           [*batch, panel, depth, column], padded with zeros
    """
    *batch, panel_count, depth_size, width = panels.shape
    *row_shape, columns = out.shape[len(batch) :]
    outer_depth, *inner_depth = a.shape[len(out.shape) - 1 :]
    row_count, inner_size = dims.product(row_shape), dims.product(inner_depth)
    l2, size = k.target.l2_bytes, F32.itemsize

    slab = dims.call(slab_length, outer_depth, inner_size * width * size, l2)
    slabs = dims.maximum(dims.ceil_div(outer_depth, slab), 1)
    # Windows overlap, so a pixel brings in less than its depth.
    row_bytes = size * dims.minimum(
        slab * inner_size, dims.maximum(a.strides[len(out.shape) - 2], 1) if inner_depth else slab
    )
    all_panels = dims.product(batch) * panel_count
    height = dims.call(
        block_height, row_count, row_bytes, columns, all_panels, tiling.rows, k.threads, l2
    )
    sums = k.scratch(tiling.rows if slabs == 1 else height, width)
    inline = instruction_count(formula) <= _INLINE_EPILOGUE
    cycles = height * tiling.vectors * (depth_size + 4 + instruction_count(formula)) // 2

    def finish_row(finish: Epilogue, vectors: Sequence[Expr], left: Index | None) -> None:
        for j, vector in enumerate(vectors):
            finish(j * k.lanes, value=vector, count=None if left is None else left - j * k.lanes)

    grid = *batch, dims.ceil_div(row_count, height), panel_count
    for *item, block, panel in k.work(*grid, cycles=cycles):
        first, end = k.block(block, height, row_count)
        column = panel * width
        finish = Epilogue(formula, out, operands).at(*item).starting(*[0] * len(row_shape), column)
        left = None if columns % width == 0 else columns - column
        for number in k.range(slabs):
            start, stop = k.block(number, slab, outer_depth)
            weights = panels.at(*item, panel).starting(start * inner_size)
            ahead = _Prefetcher(k, weights, (stop - start) * inner_size, end - first, tiling)
            for row, rows in k.runs(first, end, tiling.heights(row_count)):
                spot = sums.starting(0 if slabs == 1 else row - first)
                acc = k.tile(rows, tiling.vectors)
                if slabs != 1:
                    with k.when(k.lift(number) > 0):
                        acc.load(spot)
                places = [k.unravel(row + i, tuple(row_shape)) for i in range(rows)]
                lines = [a.at(*item, *place).starting(start) for place in places]
                multiply(k, acc, lines, weights, (stop - start, *inner_depth), ahead)
                for last in k.branch(slabs == 1 or k.lift(number) == slabs - 1):
                    if not last:
                        acc.store(spot)
                    elif inline and rows == tiling.rows and (left is None or isinstance(left, int)):
                        for i, place in enumerate(places):
                            finish_row(finish.at(*place), acc.row(i), left)
                    else:
                        acc.store(spot)
                        for i in k.range(rows):
                            vectors = [spot.vector(i, j * k.lanes) for j in range(tiling.vectors)]
                            finish_row(
                                finish.at(*k.unravel(row + i, tuple(row_shape))), vectors, left
                            )


class _Prefetcher:
    """Fetches the next piece of the weights into L2, evenly over the tiles that use this one."""

    def __init__(self, k: Kernel, piece: View, depth: Index, rows: Index, tiling: Tiling) -> None:
        width = piece.strides[0]
        self._next = piece.starting(depth)
        tiles = (k.lift(rows) + tiling.rows - 1) // tiling.rows
        self._pace = k.minimum((tiles + width - 1) // tiles, LINE // F32.itemsize)
        self._position = k.variable(0)

    def __call__(self) -> None:
        self._next.offset(self._position.value).prefetch()
        self._position.value += self._pace
