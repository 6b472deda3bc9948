"""The one GEMM and its micro-kernel, behind MatMul and all but depthwise convolutions.

A is read in place, through any strides, and its rows and its depth may each span several axes.
That makes a convolution an implicit GEMM: its rows are pixels, and its depth is the window.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from plait.backends.cpu.dsl import LINE, Count, Expr, Index, Kernel, Tile, View, packed
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels import byte_pairs
from plait.backends.cpu.kernels.conversion import widen
from plait.backends.cpu.kernels.elementwise import Epilogue, instruction_count
from plait.backends.cpu.kernels.tiling import Tiling, block_height, slab_length
from plait.ir import F32, I32, DType, dims

# An epilogue is repeated for each of a tile's rows only if it is short, and follows so shallow a
# GEMM that the way through memory would show. One loop for all tiles compiles much sooner.
_INLINE_EPILOGUE, _INLINE_DEPTH = 6, 256
_FAR_APART = 4 * LINE


def micro_kernel(
    k: Kernel,
    acc: Tile,
    rows: Sequence[View],
    panel: View,
    each_step: Callable[[], None] | None = None,
    tail: int = 0,
    read: Callable[[Expr], Expr] | None = None,
    dot: Callable[[Expr, Expr, Expr, DType], Expr] = packed.dot,
) -> None:
    """acc[i] += rows[i] @ panel, where `panel` has a line for each word of a row.

    `acc` is the register tile, of MR rows by NR columns.

    With a `tail`, the last word along a row's innermost axis has only so many elements. `read`
    widens a panel that is stored in a narrower type.
    """
    *outer, inner = rows[0].extents
    whole = inner - 1 if tail else inner
    unrolled = whole if isinstance(whole, int) and whole in (2, 3, 4) else 1
    line, panel = k.variable(0), panel.opaque()

    def step(runs: Sequence[View], p: Index, count: int | None = None) -> None:
        weights = [panel.vector(line.value, j * k.lanes) for j in range(acc.vectors)]
        weights = list(map(read, weights)) if read else weights
        for i, run in enumerate(runs):
            x = k.splat(run.word(p, count))
            for j, weight in enumerate(weights):
                acc[i, j] = dot(acc[i, j], x, weight, run.dtype)
        line.value += 1
        if each_step:
            each_step()

    for index in k.indices(outer):
        runs = [row.at(*index).opaque() for row in rows]
        for start in k.range(0, whole, unrolled):
            for p in range(unrolled):
                step([run.starting(start) for run in runs], p)
        if tail:
            step(runs, whole, tail)


def gemm(
    k: Kernel,
    out: View,
    a: View,
    panels: View,
    *operands: View,
    formula: Formula,
    tiling: Tiling,
    tail: int,
    stored: DType | None = None,
    span: int = 0,
) -> None:
    """out = formula(a @ b, *operands), with b cut into panels as wide as the tile.

    out and operands: [*batch, *rows, columns]
    a:                [*batch, *rows, *depth]
    panels:           [*batch, panel, depth, column], padded with zeros

    The depth counts words of 32 bits, each of which may pack four int8 or two bfloat16. Beside
    a float32 A, the panels may hold the bits of a narrower float: the `stored` one.

    With a `span`, so many words share a sum of 16 bits, and the last operand is the panels' excess.

    An item is one block of rows by one panel. A deep panel is taken in slabs, along the outermost
    axis of the depth, with the block's sums kept in scratch between them.
    """
    *batch, panel_count, depth, width = panels.shape
    operands, excess = (operands[:-1], operands[-1]) if span else (operands, None)
    *row_shape, columns = out.shape[len(batch) :]
    outer_depth, *inner_depth = a.shape[len(out.shape) - 1 :]
    row_count, layer = dims.product(row_shape), dims.product(inner_depth)
    l2 = k.target.l2_bytes
    read = None if stored is None else partial(widen, k, source=stored)

    slab = dims.call(slab_length, outer_depth, layer * width, l2)
    slabs = dims.maximum(dims.ceil_div(outer_depth, slab), 1)
    # Where rows overlap, as a convolution's do, each brings in only as much as lies between them.
    per_word = 4 // a.dtype.itemsize
    apart = a.strides[len(out.shape) - 2] // per_word
    row_size = dims.minimum(slab * layer, apart) if inner_depth else slab
    # A convolution's groups share cache lines, so all of them take a block before the next begins.
    interleaved = len(batch) == 1 and out.strides[0] == columns
    all_panels = panel_count if interleaved else dims.product(batch) * panel_count
    height = dims.call(
        block_height, row_count, row_size, columns, all_panels, tiling.rows, k.threads, l2
    )
    sums = k.scratch(
        tiling.rows if slabs == 1 else height, width, dtype=I32 if per_word == 4 else F32
    )
    is_short = instruction_count(formula) <= _INLINE_EPILOGUE and columns % width == 0
    in_line = is_short and slabs == 1 and dims.typical(depth) < _INLINE_DEPTH
    # A narrow panel's results lie too far apart for the CPU to foresee them.
    is_scattered = dims.typical(columns) * out.dtype.itemsize >= _FAR_APART

    # Weights that a batch of GEMMs shares are in the cache after the first.
    is_shared = any(n != 1 and step == 0 for n, step in zip(batch, panels.strides, strict=False))

    cycles = height * tiling.vectors * (depth + 4 + instruction_count(formula)) // 2
    blocks = dims.ceil_div(row_count, height)
    grid = (blocks, *batch) if interleaved else (*batch, blocks)
    flops = 2 * per_word * depth + len(formula.terms), *out.shape
    for *matrix, panel in k.work(*grid, panel_count, cycles=cycles, flops=flops):
        block = matrix.pop(0 if interleaved else -1)
        first, end = k.block(block, height, row_count)
        column = panel * width
        finish = Epilogue(formula, out, operands).at(*matrix)
        finish = finish.starting(*[0] * len(row_shape), column)
        writer = TileWriter(k, finish, tiling, None if columns % width == 0 else columns - column)
        for number in k.range(slabs):
            start, stop = k.block(number, slab, outer_depth)
            weights = panels.at(*matrix, panel).starting(start * layer)
            upcoming = weights.starting((stop - start) * layer)
            ahead = None if is_shared else prefetcher(k, upcoming, end - first, tiling)
            is_first, is_last = (slabs == 1 or k.lift(number) == n for n in (0, slabs - 1))
            for top in k.range(first, end, tiling.rows):
                bottom = k.minimum(top + tiling.rows, end)
                kept = sums.starting(0 if slabs == 1 else top - first)
                for row, rows in k.runs(top, bottom, tiling.heights(row_count)):
                    acc = k.tile(rows, tiling.vectors, dtype=sums.dtype)
                    own = kept.starting(row - top).opaque()
                    places = [k.unravel(row + i, row_shape) for i in range(rows)]
                    lines = [a.at(*matrix, *place) for place in places]
                    if is_scattered:
                        writer.prefetch(places)
                    for fresh in k.branch(is_first):
                        if not fresh:
                            acc.load(own)
                        elif excess:
                            byte_pairs.add_excess(k, acc, lines, excess.at(*matrix, panel), tail)
                    lines = [line.part(start, stop) for line in lines]
                    if span > 1:
                        byte_pairs.micro_kernel(k, acc, lines, weights, ahead)
                    else:
                        dot = byte_pairs.dot if span else packed.dot
                        micro_kernel(k, acc, lines, weights, ahead, tail, read, dot)
                    if in_line and rows == tiling.rows:
                        writer.from_registers(acc, places)
                    else:
                        acc.store(own)
                for waiting in k.branch(bottom - top < tiling.rows if in_line else is_last):
                    if waiting:
                        writer.from_memory(kept, top, bottom)


@dataclass(frozen=True)
class TileWriter:
    """Sends finished tiles of one panel through the epilogue."""

    k: Kernel
    finish: Epilogue
    tiling: Tiling
    columns_left: Count

    def prefetch(self, places: Sequence[Sequence[Index]]) -> None:
        """What the epilogue will read and write for these rows."""
        width = self.tiling.vectors * self.k.lanes
        for x in (self.finish.out, *self.finish.operands):
            for place in places if any(step != 0 for step in x.strides[:-1]) else ():
                for column in range(0, width, LINE // x.dtype.itemsize):
                    x.at(*place, column).prefetch(to_l1=True)

    def from_registers(self, acc: Tile, places: Sequence[Sequence[Index]]) -> None:
        for i, place in enumerate(places):
            self._write_row(place, acc.row(i))

    def from_memory(self, sums: View, top: Index, bottom: Index) -> None:
        k = self.k
        for r in k.range(bottom - top):
            row = sums.at(r).opaque()
            vectors = [row.vector(j * k.lanes) for j in range(self.tiling.vectors)]
            self._write_row(k.unravel(top + r, self.finish.out.shape[:-1]), vectors)

    def _write_row(self, place: Sequence[Index], vectors: Sequence[Expr]) -> None:
        finish, left = self.finish.at(*place).opaque(), self.columns_left
        for j, vector in enumerate(vectors):
            column = j * self.k.lanes
            finish(column, value=vector, count=None if left is None else left - column)


def prefetcher(k: Kernel, upcoming: View, rows: Index, tiling: Tiling) -> Callable[[], None]:
    """Fetches the next piece of the weights into L2, evenly over the tiles that use this one."""
    tiles = (k.lift(rows) + tiling.rows - 1) // tiling.rows
    pace = k.minimum((tiles + tiling.vectors * k.lanes - 1) // tiles, LINE // F32.itemsize)
    position = k.variable(0)

    def advance() -> None:
        upcoming.offset(position.value).prefetch()
        position.value += pace

    return advance
