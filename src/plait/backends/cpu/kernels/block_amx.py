"""The integer sums of the block-quantised GEMM on Intel's AMX, for 16 rows and 16 columns at once.

Each block has its own scales, so its sums leave the unit at once, and vectors scale them. Counted
from Sapphire Rapids' throughputs, 16 rows of a block of 32 take these cycles:

    dot products   16 * (8 dots + 3 or 4 to scale) / 2 ports                     88 to 96
    AMX            scaling 24 to 32, or 2 loads + product + store in series      48

Blocks of 16 would take 56 against 48, and stay with the dot products.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.backends.cpu.dsl.amx import SIDE, MatrixUnit, matrix_unit
from plait.backends.cpu.target import Target
from plait.ir import I32, Dim, dims

# A square costs as much as nine rows of dot products, however few of its rows are wanted.
_LEAST_ROWS = 12
# Shaping the registers takes 200 cycles, and filling the pipeline about 150 for each square.
_LEAST_BLOCK, _LEAST_DEPTH = 32, 512
# The first of each pair. Registers are not renamed, so neighbouring blocks take turns.
_SUMS, _ROWS, _LEVELS = 0, 2, 4


def pays(target: Target, rows: Dim, block: int, depth: Dim) -> bool:
    """Whether any item of such a GEMM could gain."""
    is_large = block >= _LEAST_BLOCK and dims.typical(depth) >= _LEAST_DEPTH
    has_rows = dims.at_most(SIDE, rows) is not False
    return target.has_matrix_unit and target.dot("i8") is not None and is_large and has_rows


def rows_taken(k: Kernel, first: Index, end: Index) -> Expr:
    """Where the squares end that take rows from `first` on. The last may reach back over others."""
    covered = k.minimum(first + k.lift(end - first + SIDE - _LEAST_ROWS) // SIDE * SIDE, end)
    return k.select(covered < SIDE, first, covered)


class BlockSums:
    """A pipeline: while one block is multiplied, the last is stored and the one before scaled."""

    def __init__(self, k: Kernel, unit: MatrixUnit, words: int) -> None:
        self._k, self._unit, self._words = k, unit, words
        self._stored = k.scratch(2, SIDE, SIDE, dtype=I32)

    def run(self, rows: View, levels: View, scale: Callable[[Index, View], None]) -> None:
        """Gives `scale` each block's number and its sums as [rows, columns], in order.

        rows:   [SIDE, blocks, words] of int8
        levels: [blocks, words, SIDE] of unsigned bytes
        """
        (blocks,) = dims.known(levels.shape[:1])

        def advance(like: int, step: Index) -> None:
            """`like` is a step with the same stages, and of the same turn."""
            turn = like % 2
            if like < blocks:
                self._multiply(turn, rows.starting(0, step), levels.at(step))
            if 0 <= like - 1 < blocks:
                self._unit.store(_SUMS + 1 - turn, self._stored.at(1 - turn))
            if like >= 2:
                scale(step - 2, self._stored.at(turn))

        # The ends are peeled, since branches in the loop make LLVM copy every accumulator.
        steady_end = max(blocks - blocks % 2, 2)
        for step in range(2):
            advance(step, step)
        for pair in self._k.range(2, steady_end, 2):
            for turn in range(2):
                advance(2 + turn, pair + turn)
        for step in range(steady_end, blocks + 2):
            advance(step, step)

    def _multiply(self, turn: int, rows: View, levels: View) -> None:
        unit = self._unit
        unit.clear(_SUMS + turn)
        for word in range(0, self._words, SIDE):
            unit.load(_ROWS + turn, rows.offset(word))
            unit.load(_LEVELS + turn, levels.starting(word))
            unit.multiply_levels(_SUMS + turn, _ROWS + turn, _LEVELS + turn)


@contextmanager
def block_sums(k: Kernel, words: int) -> Iterator[BlockSums]:
    """For blocks of so many words, which is a power of two."""
    depth = min(words, SIDE)
    shapes = [(SIDE, SIDE)] * 2 + [(SIDE, depth)] * 2 + [(depth, SIDE)] * 2
    with matrix_unit(k, shapes) as unit:
        yield BlockSums(k, unit, words)
