"""How GEMMs and attention are cut up for the registers, the caches and the threads."""

from __future__ import annotations

from dataclasses import dataclass

from plait.backends.cpu.target import Target
from plait.ir import Dim, dims
from plait.ops.encodings import Layout

_FLOAT = 4
# Divisible by the height of every tile.
QUERY_BLOCK = 12
# A block's scores stay in L1. A run's queries share each packing of its keys.
KEY_BLOCK, _QUERY_RUN = 512, 64 * QUERY_BLOCK
# The width of a tile of block-quantised weights.
QUANTISED_VECTORS = 2
# What a tile this many vectors wide costs per multiply-add, by the number of registers. Narrow ones
# load more of A, and low ones more of B.
_PRICES = {16: {1: 1.3, 2: 1.0, 3: 1.03}, 32: {1: 1.3, 2: 1.04, 3: 1.02, 4: 1.0}}


@dataclass(frozen=True)
class Tiling:
    """The micro-kernel's tile of MR × NR: `rows` rows of `vectors` vectors."""

    rows: int
    vectors: int

    def evened(self, total: Dim) -> Tiling:
        """As low as it can be and still cover `total` rows in as many tiles."""
        if not isinstance(total, int) or not total:
            return self
        return Tiling(-(-total // -(-total // self.rows)), self.vectors)

    def beside_pairs(self, target: Target, span: int) -> Tiling:
        """Leaves room for `span` lines of B, as many words of A and products, and a constant."""
        free = target.registers - span * (self.vectors + 2) - 1
        return Tiling(min(free // self.vectors, self.rows), self.vectors)

    def heights(self, total: Dim) -> list[int]:
        """The heights of the tiles that cover `total` rows. Each is a copy of the inner loop."""
        rest = total % self.rows
        if isinstance(rest, int):
            return [
                height
                for height in (self.rows, rest)
                if height and dims.at_most(height, total) is not False
            ]
        # What is left over is a multiple of whatever divides both the tile and the total.
        least = next(n for n in (4, 2, 1) if self.rows % n == 0 and total % n == 0)
        return [self.rows, *(height for height in (4, 2, 1) if least <= height < self.rows)]


def tallest(target: Target, vectors: int, limit: int = 12, copies: int = 1) -> Tiling:
    """Beside the tile, the registers hold `copies` of one row of B and of one element of A."""
    free = target.registers - copies * (vectors + 1)
    return Tiling(min(free // vectors // 2 * 2, limit), vectors)


def choose_tiling(
    target: Target, columns: Dim, row_limit: int = 12, copies: int = 1, widest: int = 3
) -> Tiling:
    needed = -(-dims.typical(columns) // target.lanes)
    widths = range(max(target.registers // 8, widest), 0, -1)
    prices = _PRICES[target.registers]
    vectors = min(widths, key=lambda width: -(-needed // width) * width * prices[width])
    return tallest(target, vectors, row_limit, copies)


def slab_length(length: int, floats_each: int, l2: int) -> int:
    """How much of the depth to take at once, so that two pieces of a panel and some of A fit."""
    slabs = -(-length * floats_each * _FLOAT // (l2 // 4))
    return max(-(-length // max(slabs, 1)), 1)


def block_height(
    rows: int, row_size: int, columns: int, panels: int, tile: int, threads: int, l2: int
) -> int:
    """How many rows of A one item takes. `panels` counts over the whole batch."""
    row_bytes = max(row_size, 1) * _FLOAT
    blocks = -(-rows * row_bytes // (l2 * 2 // 5))
    # Many panels, as in a batch, occupy the threads by themselves.
    if (rows > columns and panels < 16 * threads) or panels < 2 * threads:
        # Threads divide the rows, and each reads all of the smaller matrix.
        if row_bytes * columns <= l2 // 4:
            blocks = max(blocks, rows // (8 * tile))
        blocks = max(blocks, -(-8 * threads // max(panels, 1)))
        blocks = -(-blocks // threads) * threads
    return max(-(-rows // (max(blocks, 1) * tile)), 1) * tile


def gathered_height(rows: int, words: int, columns: int, tile: int, threads: int, l2: int) -> int:
    """How many rows one item gathers for AMX. Each block reads all the weights."""
    most = max(l2 // 4 // (words * _FLOAT * tile), 1)
    if weights_stay := words * columns * _FLOAT <= l2 // 2:
        most = min(most, 4)
    blocks = max(-(-rows // (most * tile)), 1)
    if blocks > 1 or (weights_stay and rows > columns):
        blocks = -(-blocks // threads) * threads
    return max(-(-rows // (blocks * tile)), 1) * tile


def panels_per_item(panels: int, blocks: int, threads: int) -> int:
    """Each item gathers its rows anew, so the panels are split only until a thread can steal."""
    parts = max(2 * threads // max(blocks, 1), 1) if threads > 1 else 1
    return max(-(-panels // parts), 1)


def queries_per_run(queries: int, heads: int, threads: int) -> int:
    """Each run packs keys and values anew, so a short head is split only to occupy the threads."""
    parts = 1 if heads % threads == 0 or heads >= 8 * threads else threads
    if (least := -(-queries // _QUERY_RUN)) > parts:
        parts = least + least % 2
    return max(-(-queries // (parts * QUERY_BLOCK)), 1) * QUERY_BLOCK


def items_per_head(runs: int, threads: int) -> int:
    """Runs are paired only where that leaves each thread some."""
    return -(-runs // 2) if runs > 2 * threads else runs


def patches_per_item(
    patches: int, points: int, sums: int, filters: int, tile: int, threads: int, l2: int
) -> int:
    """For Winograd's method, given the bytes of a patch's points and sums, and of the filters.

    Each item reads the filters anew, so it is large if they leave L2.
    """
    stay = filters <= l2 // 2
    tiles = max((l2 * 3 // 4 - filters * stay) // (points + sums) // tile, 2)
    blocks = -(-patches // (tile * (min(tiles, 4) if stay else tiles)))
    if blocks > 1:
        blocks = -(-blocks // threads) * threads
    return max(-(-patches // max(blocks, 1)), 1)


def quantised_tiling(target: Target, layout: Layout) -> Tiling:
    """Each cell takes two registers: its block's integer sum, and the float sum of all blocks.

    With 16 registers the float sums stay in memory. With 32, each height is the greatest at which
    LLVM spills little or nothing.
    """
    dot = target.dot("i8")
    if target.registers < 32:
        rows = 4
    elif dot and dot.unsigned_left:
        rows = 6 if layout.minimum is None else 5
    elif dot:
        rows = 4  # Each row's activations stay in a register too.
    elif layout.levels.width == 8:
        rows = 2  # Sums of 16 bits fill up within a block, so wider ones are held beside them.
    else:
        rows = 4 if target.dots and layout.levels.width <= 4 else 3
    return Tiling(rows, QUANTISED_VECTORS)


def quantised_height(rows: int, row_bytes: int, tile: int, l2: int) -> int:
    """How many rounded rows share one decoding of the weights. They stay in L2."""
    blocks = max(-(-rows * row_bytes // (l2 * 2 // 5)), 1)
    return max(-(-rows // (blocks * tile)), 1) * tile


def tokens_per_item(tokens: int, share: int) -> int:
    """Of paged attention. A few tokens are mostly of different sequences, and share nothing."""
    return 1 if tokens <= 16 else max(4 * QUERY_BLOCK // share, 1)
