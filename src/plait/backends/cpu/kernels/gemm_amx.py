"""The GEMM of int8 or bfloat16 on Intel's AMX, where the CPU has it.

The unit reads only whole squares of evenly spaced rows. So each item first gathers its rows of A
into such squares, which also settles every edge, and then takes them past several panels.
"""

from __future__ import annotations

from collections.abc import Callable

from plait.backends.cpu.dsl import LINE, Index, Kernel, View, packed
from plait.backends.cpu.dsl.amx import SIDE, MatrixUnit, matrix_unit
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import Epilogue, instruction_count
from plait.backends.cpu.kernels.gemm import TileWriter
from plait.backends.cpu.kernels.tiling import Tiling, gathered_height, panels_per_item
from plait.ir import F32, I32, DType, dims

# Four registers hold the sums of a tile, two its rows of A, and two its columns of the weights.
TILE = 2 * SIDE
_ROWS, _COLUMNS = 4, 6


def gemm_amx(
    k: Kernel,
    out: View,
    a: View,
    panels: View,
    *operands: View,
    formula: Formula,
    depth_rank: int,
    tail: int,
) -> None:
    """As `gemm`, but A may split the rows into other axes than `out` does.

    The panels' depth is padded to whole squares.
    """
    *batch, panel_count, depth, _ = panels.shape
    row_shape, columns = a.shape[len(batch) : -depth_rank], out.shape[-1]
    row_count, matrices = dims.product(row_shape), dims.product(batch)
    (words,) = dims.known([depth])
    sizes = row_count, words, columns, TILE, k.threads, k.target.l2_bytes
    height = dims.call(gathered_height, *sizes)
    blocks = dims.ceil_div(row_count, height)
    group = dims.call(panels_per_item, panel_count, matrices * blocks, k.threads)

    # An odd number of lines apart, rows do not compete for the sets of the cache.
    gathered = k.scratch(height, (words // SIDE | 1) * SIDE, dtype=I32)
    sums = k.scratch(TILE, TILE, dtype=F32 if a.dtype == packed.BFLOAT else I32)
    cycles = height * group * (words // 4 + 4 + instruction_count(formula))
    flops = 8 // a.dtype.itemsize * dims.product(a.shape[-depth_rank:]) + len(formula.terms)
    grid = *batch, blocks, dims.ceil_div(panel_count, group)
    with matrix_unit(k) as unit:
        for *matrix, block, part in k.work(*grid, cycles=cycles, flops=(flops, *out.shape)):
            first, end = k.block(block, height, row_count)
            for row in k.range(first, end):
                source = a.at(*matrix, *k.unravel(row, row_shape))
                _gather(k, gathered.at(row - first).opaque(), source.opaque(), words, tail)
            for panel in k.range(*k.block(part, group, panel_count)):
                weights, column = panels.at(*matrix, panel), panel * TILE
                finish = Epilogue(formula, out, operands).at(*matrix)
                finish = finish.starting(*[0] * (len(finish.out.shape) - 1), column)
                left = None if columns % TILE == 0 else columns - column
                writer = TileWriter(k, finish, Tiling(TILE, TILE // k.lanes), left)
                ahead = _prefetcher(k, weights.starting(words), end - first)
                for top in k.range(first, end, TILE):
                    bottom = k.minimum(top + TILE, end)
                    rows = gathered.starting(top - first)
                    for is_low in k.branch(bottom - top <= SIDE):
                        squares = 1 if is_low else 2
                        _micro_kernel(k, unit, sums, rows, squares, weights, a.dtype, ahead)
                    writer.from_memory(sums, top, bottom)


def _gather(k: Kernel, line: View, row: View, words: int, tail: int) -> None:
    """Lays a row's words end to end. Zeros follow, since zero weights would not hide a NaN."""
    *outer, run = dims.known(row.shape)
    whole = run - bool(tail)
    line.store(words - SIDE, value=k.splat(0, I32))
    position = k.variable(0)
    for index in k.indices(outer):
        source, target = row.at(*index), line.offset(position.value)
        for j, count in k.vectors(whole):
            vector = View.of(source.address, I32).vector(j, count=count)
            target.store(j, value=packed.as_read(vector, row.dtype), count=count)
        if tail:
            target[whole] = packed.as_read(source.word(whole, tail), row.dtype)
        position.value += run


def _micro_kernel(
    k: Kernel,
    unit: MatrixUnit,
    sums: View,
    rows: View,
    squares: int,
    weights: View,
    dtype: DType,
    each_step: Callable[[], None],
) -> None:
    """Rows past the end hold whatever was in the scratch, and their sums are never read."""
    cells = [(i, j) for i in range(squares) for j in range(2)]
    for i, j in cells:
        unit.clear(2 * i + j)
    for word in k.range(0, weights.shape[0], SIDE):
        for i, j in cells:
            if j == 0:
                unit.load(_ROWS + i, rows.starting(i * SIDE, word), streaming=True)
            if i == 0:
                unit.load(_COLUMNS + j, weights.starting(word, j * SIDE))
            unit.multiply(2 * i + j, _ROWS + i, _COLUMNS + j, dtype)
        each_step()
    for i, j in cells:
        unit.store(2 * i + j, sums.starting(i * SIDE, j * SIDE))


def _prefetcher(k: Kernel, upcoming: View, rows: Index) -> Callable[[], None]:
    """Fetches the next panel into L2, evenly over the tiles that use this one."""
    line = LINE // upcoming.dtype.itemsize
    tiles = (k.lift(rows) + TILE - 1) // TILE
    pace = (tiles + SIDE * TILE // line - 1) // tiles
    position = k.variable(0)

    def advance() -> None:
        for _ in k.range(pace):
            upcoming.offset(position.value).prefetch()
            position.value += line

    return advance
