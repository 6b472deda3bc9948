"""Tree ensembles.

Which way a row goes at a split cannot be predicted, so a step has no branch: it compares, and adds
the answer to the position of two adjacent children. Each step's loads wait for those of the step
before, so a row walks a group of trees at once, whose waits overlap. A leaf is its own child, and
the walk ends when all have reached one. A block of rows goes through each group in turn, which
keeps the group's nodes in the cache. Nothing needs a second row, or a gather instruction.

Consecutive groups form a grove. Votes are combined within each grove and then across the groves,
always in order. So a row's result is the same whether threads divide the rows or the groves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from typing import TypeVar

import numpy as np

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.ir import F64, I64, Array, Dim, dims
from plait.ops.trees import IDENTITIES, Aggregate

Bits = TypeVar("Bits", Array, Expr)

# Enough walks to hide a step's latency, and few enough for their positions to stay in registers.
MOST_WALKS = 8
# A node's position counts pairs of words, which in float32 an address can scale by for nothing.
WORDS_PER_POSITION = 2
_STEP_CYCLES = 2
# A block's keys and totals take at most so many bytes, unless it is one row.
_BLOCK_BYTES = 64 << 10
_BLOCKS_PER_THREAD = 2


class Node(IntEnum):
    """Unsigned words of the input's size. A split is true for the `SPAN` keys from `LOW` on."""

    LOW = 0  # In a leaf, its number.
    SPAN = 1  # Zero only in a leaf.
    COLUMN = 2  # Among the keys of a row.
    FALSE_CHILD = 3  # Its position. The true child is the node after it.


POSITIONS_PER_NODE = len(Node) // WORDS_PER_POSITION


@dataclass(frozen=True)
class Grouping:
    """The first nodes are the roots, group by group."""

    walks: int  # The trees in a group.
    groups: int
    groups_per_grove: int
    depth: int  # A guess.

    @property
    def groves(self) -> int:
        return -(-self.groups // self.groups_per_grove)


def ordered(bits: Bits) -> Bits:
    """From floats' bits as signed integers, keys in the floats' order.

    The negative zero comes just before the other, and NaNs lie beyond the infinities.
    """
    sign = 8 * bits.dtype.itemsize - 1
    keys: Bits = bits ^ ((bits >> sign) & ((1 << sign) - 1))
    return keys


def tree_ensemble(
    k: Kernel,
    out: View,
    x: View,
    features: View,
    nodes: View,
    weights: View,
    ballots: View | None = None,
    *,
    grouping: Grouping,
    aggregate: Aggregate,
) -> None:
    """out is [parts, rows, targets], with one part for all the groves or one for each.

    `features` lists those that the trees read. Without ballots, a vector may be read from any
    leaf's weights on.
    """
    parts, rows, targets = out.shape
    (columns,), width = features.shape, dims.round_up(targets, k.lanes) if targets != 1 else 1
    row_bytes = columns * nodes.dtype.itemsize + 2 * width * F64.itemsize
    block = dims.call(_block_rows, rows, row_bytes, k.threads)
    keys = k.scratch(block, columns, dtype=nodes.dtype)
    totals, subtotals = (_Totals(k, block, width, aggregate) for _ in range(2))
    groves = grouping.groves // parts
    trees = grouping.groups * grouping.walks // parts
    cycles = block * (2 * columns + trees * (_STEP_CYCLES * grouping.depth + weights.shape[1]))
    flops = rows, grouping.groups * grouping.walks, grouping.depth

    for part, number in k.work(parts, dims.ceil_div(rows, block), cycles=cycles, flops=flops):
        top, bottom = k.block(number, block, rows)
        for row in k.range(bottom - top):
            _write_keys(k, keys.at(row), x.at(top + row), features)
            totals.clear(row)
            subtotals.clear(row)
        for grove in k.range(part * groves, (part + 1) * groves):
            for group in k.range(*k.block(grove, grouping.groups_per_grove, grouping.groups)):
                roots = [group * grouping.walks + walk for walk in range(grouping.walks)]
                for row in k.range(bottom - top):
                    leaves = _leaves_reached(k, nodes, roots, keys.at(row))
                    subtotals.count_votes(row, leaves, weights, ballots)
            for row in k.range(bottom - top):
                totals.absorb(row, subtotals)
                subtotals.clear(row)
        for row in k.range(bottom - top):
            for target in k.range(targets):
                out[part, top + row, target] = totals.view[row, target].astype(out.dtype)


def combine_groves(k: Kernel, out: View, parts: View, *, aggregate: Aggregate) -> None:
    """parts is [parts, elements] in float64, and out is [elements]."""
    combine, (count, size) = _combiner(k, aggregate), parts.shape
    for (vector,) in k.work(dims.ceil_div(size, k.lanes), cycles=4 * count + 4):
        start = vector * k.lanes
        lanes = size - start
        total = k.variable(parts.vector(0, start, count=lanes))
        for part in k.range(1, count):
            total.value = combine(total.value, parts.vector(part, start, count=lanes))
        out.store(start, value=total.value.astype(out.dtype), count=lanes)


def _block_rows(rows: int, row_bytes: int, threads: int) -> int:
    """As many as fit, in blocks that the threads can share evenly."""
    least = threads * _BLOCKS_PER_THREAD if threads > 1 else 1
    blocks = max(-(-rows * row_bytes // (_BLOCK_BYTES * least)), 1) * least
    return max(-(-rows // blocks), 1)


def _write_keys(k: Kernel, keys: View, row: View, features: View) -> None:
    signed = np.dtype(f"i{row.dtype.itemsize}")
    for column in k.range(keys.shape[0]):
        bits = row[features[column].astype(I64)].reinterpret(signed)
        keys[column] = ordered(bits).astype(keys.dtype)


def _leaves_reached(k: Kernel, nodes: View, roots: Sequence[Index], keys: View) -> list[Expr]:
    positions = [k.variable(root * POSITIONS_PER_NODE) for root in roots]

    def reached() -> list[View]:
        return [nodes.offset(position.value * WORDS_PER_POSITION) for position in positions]

    for _ in k.as_long_as(lambda: reduce(Expr.__or__, (n[Node.SPAN] for n in reached())) != 0):
        for position, node in zip(positions, reached(), strict=True):
            # Below the interval, the difference wraps round to above it.
            is_true = keys[node[Node.COLUMN].astype(I64)] - node[Node.LOW] < node[Node.SPAN]
            step = is_true.astype(I64) * POSITIONS_PER_NODE
            position.value = node[Node.FALSE_CHILD].astype(I64) + step
    return [node[Node.LOW].astype(I64) for node in reached()]


def _combiner(k: Kernel, aggregate: Aggregate) -> Callable[[Expr, Expr], Expr]:
    return Expr.__add__ if aggregate == "sum" else k.minimum if aggregate == "min" else k.maximum


class _Totals:
    """A row of float64 for each row of a block: one number, or whole vectors."""

    def __init__(self, k: Kernel, rows: Dim, width: Dim, aggregate: Aggregate) -> None:
        self.view = k.scratch(rows, width, dtype=F64)
        self._k, self._width, self._lanes = k, width, 1 if width == 1 else k.lanes
        self._combine, self._identity = _combiner(k, aggregate), IDENTITIES[aggregate]

    def clear(self, row: Index) -> None:
        for column in self._k.range(0, self._width, self._lanes):
            self._write(row, column, self._k.lift(self._identity, F64))

    def absorb(self, row: Index, other: _Totals) -> None:
        for column in self._k.range(0, self._width, self._lanes):
            self._include(row, column, self._read(other.view, row, column))

    def count_votes(
        self, row: Index, leaves: Sequence[Expr], weights: View, ballots: View | None
    ) -> None:
        k = self._k
        if ballots is None:
            for column in k.range(0, self._width, self._lanes):
                votes = (self._read(weights, leaf, column).astype(F64) for leaf in leaves)
                self._include(row, column, reduce(self._combine, votes))
            return
        for slot in k.range(weights.shape[1]):
            for leaf in leaves:
                cell = row, ballots[leaf, slot].astype(I64)
                self.view[cell] = self._combine(self.view[cell], weights[leaf, slot].astype(F64))

    def _include(self, row: Index, column: Index, value: Expr) -> None:
        self._write(row, column, self._combine(self._read(self.view, row, column), value))

    def _read(self, table: View, row: Index, column: Index) -> Expr:
        return table[row, column] if self._lanes == 1 else table.vector(row, column)

    def _write(self, row: Index, column: Index, value: Expr) -> None:
        if self._lanes == 1:
            self.view[row, column] = value
        else:
            self.view.store(row, column, value=value)
