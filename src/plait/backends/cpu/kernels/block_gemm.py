"""GEMV and GEMM on block-quantised weights, and the rounding of their activations to int8.

One row decodes the weights straight into its sums. Several rows share a decoded copy in L1, so
either way the weights are read once. Each row's arithmetic is the same, whatever rows are with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from plait.backends.cpu.dsl import LINE, Expr, Index, Kernel, Tile, View
from plait.backends.cpu.dsl.amx import SIDE
from plait.backends.cpu.dsl.block_dot import BlockDot, in_every_lane, offset, plane, planes
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels import block_amx
from plait.backends.cpu.kernels.conversion import nearest_integer
from plait.backends.cpu.kernels.elementwise import Epilogue, instruction_count
from plait.backends.cpu.kernels.indexing import position
from plait.backends.cpu.kernels.superblock import Superblock, word_order, zero_of
from plait.backends.cpu.kernels.tiling import Tiling, quantised_height
from plait.ir import F32, I32, Dim, dims
from plait.ops.blocks import LARGEST_ACTIVATION, NEGLIGIBLE_PEAK
from plait.ops.encodings import Encoding

# In bytes, past the superblock at hand. It covers the latency of memory.
_PREFETCH_DISTANCE = 1536
_RUN = 16
# So many independent integer sums hide the latency of a dot product.
_CHAINS = 4


def activation_words(block: int) -> int:
    """A rounded block is its int8 levels, their scale, and their sum as a float."""
    return block // 4 + 2


def round_blocks(k: Kernel, out: View, x: View, *, order: tuple[int, ...], zero: int) -> None:
    """x is [rows, blocks, block]. If the weights' levels have a `zero`, the sum is times -zero."""
    rows, blocks, size = x.shape
    assert isinstance(size, int)
    for (row,) in k.work(rows, cycles=blocks * (20 + size // 4), flops=x.shape):
        for block in k.range(blocks):
            vectors = [x.vector(row, block, j) for j in range(0, size, k.lanes)]
            peak = k.across(_tree(k.maximum, [abs(vector) for vector in vectors]), k.maximum)
            inverse = k.select(peak > NEGLIGIBLE_PEAK, LARGEST_ACTIVATION / peak, 0)
            levels = [nearest_integer(vector * inverse) for vector in vectors]
            rounded, scale = out.at(row, block), peak / LARGEST_ACTIVATION
            per_run = _RUN // k.lanes
            for run in range(size // _RUN):
                joined = _tree(_concatenated, levels[run * per_run : (run + 1) * per_run])
                words = joined.shuffle(joined, order).astype(np.dtype(np.int8)).regrouped(I32)
                for word in range(words.lanes):
                    rounded[run * words.lanes + word] = words.lane(word)
            total = k.across(_tree(Expr.__add__, levels), Expr.__add__) * (-zero or 1)
            rounded[size // 4] = scale.reinterpret(I32)
            rounded[size // 4 + 1] = (total.astype(F32) * scale).reinterpret(I32)


class _Block(NamedTuple):
    """One block of each row of a panel."""

    levels: Callable[[int, int], Expr]  # By plane and word.
    scale: Callable[[], Expr]
    minimum: Callable[[], Expr | None]


def block_gemm(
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

    x:      [rows, blocks, words], from `round_blocks`
    panels: [groups, tiling.vectors, superblocks, bytes], padded with zeros
    """
    (row_count, columns), (groups, vectors, superblocks, size) = out.shape, dims.known(panels.shape)
    layout, blocks = encoding.layout, x.shape[1]
    per_superblock, words = encoding.superblock // layout.block, layout.block // 4
    plane_count, width = planes(k.target, layout.levels.width), tiling.vectors * k.lanes
    decoded = k.scratch(blocks, vectors, plane_count * words + 2, k.lanes, dtype=I32)
    depth: Dim = blocks * layout.block
    has_squares = block_amx.pays(k.target, row_count, layout.block, depth)
    tallest = SIDE if has_squares else tiling.rows
    floats, sums = decoded.as_floats(), k.scratch(tallest, width)

    def in_memory(panel: View, number: Index) -> Iterator[_Block]:
        memory = panel.at(number).opaque()
        found, lines = Superblock(k, encoding, memory), range(0, size, LINE)

        def levels(block: int, number: int, word: int) -> Expr:
            return plane(found.levels(block, word), number, layout.levels.width)

        for n in range(per_superblock):
            # Evenly spread, since a burst fills the queue of misses and stalls.
            start, stop = (each * len(lines) // per_superblock for each in (n, n + 1))
            for line in lines[start:stop]:
                memory.offset(_PREFETCH_DISTANCE + size + line).prefetch(to_l1=True)
            yield _Block(partial(levels, n), partial(found.scale, n), partial(found.minimum, n))

    def in_scratch(block: Index, vector: Index) -> _Block:
        own, own_floats = decoded.at(block, vector), floats.at(block, vector)
        return _Block(
            lambda number, word: own.vector(number * words + word, 0),
            lambda: own_floats.vector(plane_count * words, 0),
            lambda: (
                None if layout.minimum is None else own_floats.vector(plane_count * words + 1, 0)
            ),
        )

    def gemv(group: View, row: View) -> None:
        for vector in k.range(vectors):
            acc = k.tile(1, 1)
            for number in k.range(superblocks):
                rounded = row.starting(number * per_superblock).opaque()
                for block, weights in enumerate(in_memory(group.at(vector), number)):
                    _accumulate(k, acc, encoding, [rounded.at(block)], [weights])
            sums.store(0, vector * k.lanes, value=acc[0, 0])

    def decode(group: View) -> None:
        for vector in k.range(vectors):
            for number in k.range(superblocks):
                for block, weights in enumerate(in_memory(group.at(vector), number)):
                    own = decoded.at(number * per_superblock + block, vector)
                    parts = [weights.levels(*divmod(i, words)) for i in range(plane_count * words)]
                    for part in weights.scale(), weights.minimum():
                        parts += [] if part is None else [part.reinterpret(I32)]
                    for i, part in enumerate(parts):
                        own.store(i, 0, value=part)

    def tile(top: Index, rows: int, upcoming: View) -> None:
        acc = k.tile(rows, tiling.vectors)
        if is_crowded := k.target.registers < 32:
            acc = acc.moved_to(sums.opaque())
        for block in k.range(blocks):
            # A few rows would otherwise leave memory idle, and then wait for it.
            for line in range(0, pace := vectors * size // per_superblock, LINE):
                upcoming.offset(block * pace + line).prefetch()
            rounded = [x.starting(top).at(i, block) for i in range(rows)]
            _accumulate(
                k, acc, encoding, rounded, [in_scratch(block, j) for j in range(acc.vectors)]
            )
        if not is_crowded:
            acc.store(sums)

    def square(unit: block_amx.BlockSums, top: Index, vector: Index) -> None:
        acc, rows = k.tile(SIDE, 1), x.starting(top).opaque()

        def scale(block: Index, integers: View) -> None:
            column = rows.starting(0, block).opaque()
            rounded, weights = [column.at(i, 0) for i in range(SIDE)], [in_scratch(block, vector)]
            _add_scaled(k, acc, encoding, rounded, weights, lambda i, _: integers.vector(i, 0))

        unit.run(rows, decoded.starting(0, vector).without(1), scale)
        acc.store(sums.starting(0, vector * k.lanes))

    def squares(group: Index, first: Index, end: Index) -> None:
        with block_amx.block_sums(k, words) as unit:
            for start in k.range(first, end, SIDE):
                bottom = k.minimum(start + SIDE, end)
                for vector in k.range(vectors):
                    square(unit, bottom - SIDE, vector)
                write(group, bottom - SIDE, start, bottom)

    def write(group: Index, top: Index, start: Index, bottom: Index) -> None:
        """The rows from `start` on, of the sums of those from `top` on."""
        for row in k.range(start, bottom):
            finish = Epilogue(formula, out, operands).at(row)
            for j in k.range(0, width, k.lanes):
                column = group * width + j
                count = None if columns % width == 0 else columns - column
                finish(column, value=sums.vector(row - top, j), count=count)

    row_bytes = 4 * blocks * activation_words(layout.block)
    height = dims.call(quantised_height, row_count, row_bytes, tallest, k.target.l2_bytes)
    cycles = (dims.minimum(height, row_count) + 1) * tiling.vectors * depth // 5
    flops = 2 * depth + instruction_count(formula), *out.shape
    for part, group in k.work(dims.ceil_div(row_count, height), groups, cycles=cycles, flops=flops):
        first, end = k.block(part, height, row_count)
        is_lone = k.lift(end - first) == 1
        with k.when(~is_lone):
            decode(panels.at(group))
        if has_squares:
            taken = block_amx.rows_taken(k, first, end)
            with k.when(taken > first):
                squares(group, first, taken)
            first = taken
        for top in k.range(first, end, tiling.rows):
            bottom = k.minimum(top + tiling.rows, end)
            for lone in k.branch(is_lone):
                if lone:
                    gemv(panels.at(group), x.at(top))
                    continue
                for rows in range(1, tiling.rows + 1):
                    with k.when(bottom - top == rows):
                        tile(top, rows, panels.at(group + 1, 0, 0))
            write(group, top, top, bottom)


def _accumulate(
    k: Kernel, acc: Tile, encoding: Encoding, rows: list[View], panels: list[_Block]
) -> None:
    """The micro-kernel: one block of some rounded rows, times the same block of some panels."""
    bits, words = encoding.layout.levels.width, encoding.layout.block // 4
    chains = min(words // 4, max(_CHAINS // len(acc.cells()), 1))
    dots = {cell: BlockDot(k, bits, chains) for cell in acc.cells()}
    for number in range(planes(k.target, bits)):
        for word in range(words):
            levels = [panel.levels(number, word) for panel in panels]
            for i, row in enumerate(rows):
                activations = in_every_lane(row, word)
                for j, own in enumerate(levels):
                    dots[i, j].add(own, activations, number)
    _add_scaled(k, acc, encoding, rows, panels, lambda i, j: dots[i, j].result())


def _add_scaled(
    k: Kernel,
    acc: Tile,
    encoding: Encoding,
    rows: list[View],
    panels: list[_Block],
    integer_sum: Callable[[int, int], Expr],
) -> None:
    """All the rounding is here, so a row's result is the same wherever its integers are summed."""
    words, stated = encoding.layout.block // 4, zero_of(encoding)
    zero = stated - offset(k.target, encoding.layout.levels.width)
    for i, row in enumerate(rows):
        scale, total = (k.splat(row.as_floats()[words + n]) for n in range(2))
        correction = total if zero in (0, stated) else total * (-zero / (-stated or 1))
        for j, panel in enumerate(panels):
            products = integer_sum(i, j).astype(F32)
            real = k.fma(products, scale, correction) if zero else products * scale
            acc[i, j] = k.fma(real, panel.scale(), acc[i, j])
            if (minimum := panel.minimum()) is not None:
                acc[i, j] = k.fma(minimum, total, acc[i, j])


def block_gather(
    k: Kernel, out: View, indices: View, panels: View, *, encoding: Encoding, rows: int
) -> None:
    """From the GEMM's panels, as [panels, superblocks, bytes], so tied weights are held once."""
    layout, order = encoding.layout, word_order(encoding)
    for (i,) in k.work(out.shape[0], cycles=3 * out.shape[1], touches=(out,)):
        row = position(k, indices[i], rows)
        for number in k.range(panels.shape[1]):
            found = Superblock(k, encoding, panels.at(row // k.lanes, number), row % k.lanes)
            weights = out.at(i).starting(number * encoding.superblock)
            for block in range(encoding.superblock // layout.block):
                scale, minimum = found.scale(block), found.minimum(block)
                for word in range(layout.block // 4):
                    four = found.levels(block, word).regrouped(np.dtype(np.uint8)).astype(F32)
                    four = (four - zero_of(encoding)) * scale
                    four = four if minimum is None else four + minimum
                    for byte in range(4):
                        weights[order[block * layout.block + 4 * word + byte]] = four.lane(byte)


def _concatenated(a: Expr, b: Expr) -> Expr:
    return a.shuffle(b, range(2 * a.lanes))


def _tree(combine: Callable[[Expr, Expr], Expr], parts: list[Expr]) -> Expr:
    """For a power of two of them."""
    while len(parts) > 1:
        parts = [combine(*parts[i : i + 2]) for i in range(0, len(parts), 2)]
    return parts[0]
