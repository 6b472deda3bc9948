"""3 × 3 convolution by Winograd's F(2 × 2, 3 × 3): 16 products for four results, in place of 36.

A patch of 4 × 4 pixels and the filters are each transformed into 16 points. At each point the
channels meet in an ordinary product, and the 16 sums are transformed back into 2 × 2 results. No
result depends on a pixel outside its own window, but an infinity inside it may give NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from plait.backends.cpu.dsl import Expr, Index, Kernel, View, narrow
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import Epilogue
from plait.backends.cpu.kernels.product import multiply, prefetcher
from plait.backends.cpu.kernels.tiling import Tiling, patches_per_item
from plait.ir import F32, Array, dims

POINTS = 16
_FILTER_TRANSFORM = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], F32) / 2


def transformed_filters(filters: Array) -> Array:
    """From [outputs, channels, 3, 3] to [outputs, point, channels]."""
    taps = filters.reshape(*filters.shape[:2], 9).swapaxes(1, 2)
    return np.asarray(np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM) @ taps)


def _to_points(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, b - d]


def _to_results(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a + b + c, b - c - d]


def _both_ways(transform: Callable[..., list[Expr]], rows: list[list[Expr]]) -> list[list[Expr]]:
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [transform(*row) for row in zip(*columns, strict=True)]


def winograd(
    k: Kernel, out: View, x: View, panels: View, *operands: View, formula: Formula, tiling: Tiling
) -> None:
    """Images are [batch, y, x, channel], and x has its padding. Panels are as in `product`.

    An item transforms a block of patches, and takes them through some of the panels.
    """
    batch, height, width, columns = out.shape
    channels, (panel_count, depth, panel_width) = x.shape[-1], panels.shape
    grid, words = (batch, dims.ceil_div(height, 2), dims.ceil_div(width, 2)), depth // POINTS
    patches = dims.product(grid)
    sizes = depth * 4, panel_count * panel_width
    block = dims.call(patches_per_item, patches, *sizes, tiling.rows, k.target.l2_bytes)
    blocks = dims.ceil_div(patches, block)
    share = dims.ceil_div(panel_count, dims.ceil_div(k.threads, dims.maximum(blocks, 1)))
    # A spare point keeps the patches out of each other's cache sets.
    points = k.scratch(block, POINTS + 1, channels, dtype=x.dtype)
    sums = k.scratch(block, POINTS + 1, panel_width)

    def transform(patch: Sequence[Index], target: View) -> None:
        image, top, left = patch[0], patch[1] * 2, patch[2] * 2
        # Past an odd edge, any pixel will do for the result that is not written.
        ys, xs = (
            [start, start + 1, start + 2, k.minimum(start + 3, extent - 1)]
            for start, extent in ((top, x.shape[1]), (left, x.shape[2]))
        )
        lines = [x.at(image, y).opaque() for y in ys]
        for c, count in k.vectors(channels):
            pixels = [
                [narrow.from_bfloat(line.vector(i, c, count=count)) for i in xs] for line in lines
            ]
            for point, value in enumerate(v for row in _both_ways(_to_points, pixels) for v in row):
                target.store(point, c, value=narrow.to_bfloat(value), count=count)

    def write(patch: Sequence[Index], source: View, first_column: Index) -> None:
        image, top, left = patch[0], patch[1] * 2, patch[2] * 2
        finish = (
            Epilogue(formula, out, operands).at(image).starting(top, left, first_column).opaque()
        )
        for c, count in k.vectors(k.minimum(columns - first_column, panel_width)):
            totals = [[source.vector(4 * i + j, c) for j in range(4)] for i in range(4)]
            for i, row in enumerate(_both_ways(_to_results, totals)):
                for j, value in enumerate(row):
                    with k.when((k.lift(top) + i < height) & (k.lift(left) + j < width)):
                        finish(i, j, c, value=value, count=count)

    cycles, flops = block * share * tiling.vectors * depth // 2, (2 * 9 * channels, *out.shape)
    for number, part in k.work(
        blocks, dims.ceil_div(panel_count, share), cycles=cycles, flops=flops
    ):
        first, end = k.block(number, block, patches)
        count = k.lift(end - first)
        for i in k.range(count):
            transform(k.unravel(first + i, grid), points.at(i).opaque())
        for panel in k.range(*k.block(part, share, panel_count)):
            for point in k.range(POINTS):
                weights = panels.at(panel).starting(point * words)
                ahead = prefetcher(k, weights.starting(words), count, tiling)
                for row, rows in k.runs(0, count, tiling.heights(patches)):
                    acc, tile = k.tile(rows, tiling.vectors), points.starting(row, point)
                    multiply(
                        k, acc, [tile.at(i, 0).in_words() for i in range(rows)], weights, ahead
                    )
                    for i, j in acc.cells():
                        sums.starting(row, point).store(i, 0, j * k.lanes, value=acc[i, j])
            for i in k.range(count):
                write(k.unravel(first + i, grid), sums.at(i).opaque(), panel * panel_width)
