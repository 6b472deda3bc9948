"""3 × 3 convolution by Winograd's method: 16 products for 2 × 2 results, or 36 for 4 × 4.

A patch of pixels and the filters are each transformed into so many points. At each point the
channels meet in an ordinary GEMM, and the sums are transformed back. So each result has errors
in proportion to the whole patch. One with a NaN, an infinity or an outlier, such as the value that
marks missing data, is therefore computed again, directly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from plait.backends.cpu.dsl import Expr, Index, Kernel, View, packed
from plait.backends.cpu.dsl.view import Count
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import Epilogue
from plait.backends.cpu.kernels.gemm import micro_kernel, prefetcher
from plait.backends.cpu.kernels.tiling import Tiling, patches_per_item
from plait.backends.cpu.kernels.winograd_patch import HAS_OUTLIER, Patch, widened
from plait.ir import F32, I64, Array, dims

# The larger patch interpolates at 0, ±A, ±B and infinity. These round less than ±1 and ±2 do.
_A, _B = 0.625, 1.5
_NODES = {2: (0, 1, -1), 4: (0, _A, -_A, _B, -_B)}


def transformed_filters(filters: Array, side: int) -> Array:
    """From [outputs, channels, 3, 3] to [outputs, point, channels]."""
    nodes = _NODES[side]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in nodes if q != p) for p in nodes]
    one_axis = np.array([*rows, [0, 0, 1]])
    taps = filters.reshape(*filters.shape[:2], 9).swapaxes(1, 2)
    return np.asarray(np.kron(one_axis, one_axis).astype(F32) @ taps)


def _to_points(d: Sequence[Expr]) -> list[Expr]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    fma, inner = d[0].f.fma, list[Expr]()
    for node, other in (_A, _B), (_B, _A):
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        inner += fma(odd, node, even), fma(odd, -node, even)
    first, last = (
        fma(d[i], (_A * _B) ** 2, fma(d[i + 2], -(_A**2) - _B**2, d[i + 4])) for i in (0, 1)
    )
    return [first, *inner, last]


def _to_results(m: Sequence[Expr]) -> list[Expr]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    fma, sums, differences = m[0].f.fma, (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        fma(differences[0], _A, differences[1] * _B),
        fma(sums[0], _A**2, sums[1] * _B**2),
        fma(differences[0], _A**3, fma(differences[1], _B**3, m[5])),
    ]


def _both_ways(
    transform: Callable[[Sequence[Expr]], list[Expr]], lines: Iterable[Sequence[Expr]]
) -> Iterator[tuple[int, int, Expr]]:
    """Lazily, so that loads and stores stand beside the arithmetic that they belong to."""
    for j, column in enumerate(zip(*map(transform, lines), strict=True)):
        for i, value in enumerate(transform(column)):
            yield i, j, value


def _read(line: View, xs: Sequence[Index], c: Index, count: Count, sums: list[Expr]) -> list[Expr]:
    """Some channels of a line's pixels. Their sum of squares joins the `sums`."""
    pixels = [widened(line.vector(x, c, count=count)) for x in xs]
    sums.append(reduce(lambda total, p: line.f.fma(p, p, total), pixels[1:], pixels[0] * pixels[0]))
    return pixels


def _greater(a: Expr, b: Expr) -> Expr:
    """One instruction, since a NaN shows in the results anyway."""
    return a.f.select(a > b, a, b)


def winograd(
    k: Kernel,
    out: View,
    x: View,
    panels: View,
    filters: View,
    *operands: View,
    formula: Formula,
    tiling: Tiling,
    side: int,
) -> None:
    """Images are [batch, y, x, channel], and x has its padding. Panels are as in `gemm`.

    `filters` are the plain ones, [y, x, channel, output]. An item transforms a block of patches,
    each of `side` × `side` results, and takes them through some of the panels.
    """
    batch, height, width, columns = out.shape
    channels, (panel_count, depth, panel_width) = x.shape[-1], panels.shape
    size, is_bfloat16 = side + 2, x.dtype != F32
    grid, words = (batch, dims.ceil_div(height, side), dims.ceil_div(width, side)), depth // size**2
    patches = dims.product(grid)
    sizes = depth * 4, size**2 * panel_width * 4, depth * 4 * panel_count * panel_width
    block = dims.call(patches_per_item, patches, *sizes, tiling.rows, k.threads, k.target.l2_bytes)
    blocks = dims.ceil_div(patches, block)
    share = dims.ceil_div(panel_count, dims.ceil_div(k.threads, dims.maximum(blocks, 1)))
    # A spare point keeps the patches out of each other's cache sets.
    points = k.scratch(block, size**2 + 1, dims.round_up(channels, k.lanes), dtype=x.dtype)
    sums, results = k.scratch(block, size**2 + 1, panel_width), k.scratch(side, side, panel_width)
    verdicts = k.scratch(block, dtype=I64)

    def transform(patch: Patch, target: View) -> Expr:
        """Fills `target`, and gives the greatest of the channels' sums of squares."""
        (lines, xs), loudest = patch.lines(), k.variable(k.splat(0))
        for c, count in patch.channel_vectors():
            squares: list[Expr] = []
            pixels = (_read(line, xs, c, count, squares) for line in lines)
            for i, j, value in _both_ways(_to_points, pixels):
                target.store(
                    i * size + j, c, value=packed.to_bfloat(value) if is_bfloat16 else value
                )
            loudest.value = _greater(reduce(Expr.__add__, squares), loudest.value)
        return k.across(loudest.value, _greater)

    def transform_back(source: View, used: Index) -> Expr:
        """Fills `results`, and tells whether any is not finite."""
        total = k.variable(k.splat(0))
        for c in k.range(0, used, k.lanes):
            lines = ([source.vector(i * size + j, c) for j in range(size)] for i in range(size))
            for i, j, value in _both_ways(_to_results, lines):
                results.store(i, j, c, value=value)
                if {i, j} <= {0, side - 1}:  # Every point reaches one of the corners.
                    total.value += value
        return k.across(total.value * 0, Expr.__add__).is_nan()

    def finish_patch(patch: Patch, source: View, verdict: Expr, first_column: Index) -> None:
        is_whole = columns % panel_width == 0
        used = panel_width if is_whole else k.minimum(columns - first_column, panel_width)
        with k.when(transform_back(source, used) | (verdict >= HAS_OUTLIER), rarely=True):
            patch.convolve_directly(results, filters.starting(0, 0, 0, first_column), used)
        with k.when(verdict != 0, rarely=True):
            patch.restore_zeros(results, verdict)
        finish = Epilogue(formula, out, operands).at(patch.image)
        finish = finish.starting(patch.top, patch.left, first_column)
        for i, j in k.indices((patch.rows, patch.columns)):
            pixel, values = finish.at(i, j).opaque(), results.at(i, j).opaque()
            for c in range(0, tiling.vectors * k.lanes, k.lanes):
                pixel(c, value=values.vector(c), count=None if is_whole else used - c)

    cycles, flops = block * share * tiling.vectors * depth // 2, (2 * 9 * channels, *out.shape)
    parts = dims.ceil_div(panel_count, share)
    for number, part in k.work(blocks, parts, cycles=cycles, flops=flops):
        first, end = k.block(number, block, patches)
        count = k.lift(end - first)
        for i in k.range(count):
            patch = Patch(k, x, k.unravel(first + i, grid), side)
            verdicts[i] = patch.verdict(transform(patch, points.at(i).opaque()))
        for panel in k.range(*k.block(part, share, panel_count)):
            for point in k.range(size**2):
                weights = panels.at(panel).starting(point * words)
                ahead = prefetcher(k, weights.starting(words), count, tiling)
                for row, rows in k.runs(0, count, tiling.heights(block)):
                    acc, tile = k.tile(rows, tiling.vectors), points.starting(row, point)
                    lines = [tile.at(i, 0).in_words().part(0, words) for i in range(rows)]
                    micro_kernel(k, acc, lines, weights, ahead)
                    for i, j in acc.cells():
                        sums.starting(row, point).store(i, 0, j * k.lanes, value=acc[i, j])
            for i in k.range(count):
                patch = Patch(k, x, k.unravel(first + i, grid), side)
                finish_patch(patch, sums.at(i).opaque(), verdicts[i], panel * panel_width)
