"""The core of flash attention: two GEMMs around an online softmax, on scores that stay in L1.

Each query keeps its greatest score so far, the sum of its weights and their sum of values. Keys
that no query of a tile sees are skipped. Blocks start at fixed positions and hidden keys add exact
zeros, so a query's result does not depend on which queries or how much padding it is computed with.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import and_
from typing import NamedTuple

from plait.backends.cpu.dsl import LINE, Count, Expr, Index, Kernel, Tile, View
from plait.backends.cpu.kernels.approximations import decay
from plait.backends.cpu.kernels.gemm import micro_kernel
from plait.backends.cpu.kernels.normalise import larger
from plait.backends.cpu.kernels.tiling import KEY_BLOCK, QUERY_BLOCK, Tiling, tallest
from plait.ir import BOOL, I64, Dim, dims
from plait.ops import Attention


class KeyBlock(NamedTuple):
    """Up to `KEY_BLOCK` keys and their values, as the GEMM's panels."""

    key_panel: Callable[[Index], View]  # [features, keys], from this key on
    value_panel: Callable[[Index], View]  # [keys, features], from this feature on
    read: Callable[[Expr], Expr] | None = None  # From the type that they are stored in.
    # In elements: how far beyond each key, and each value, to prefetch while it is read.
    leads: tuple[Index, Index] | None = None


class QueryRun:
    """The state of up to `most` queries. `start` and `stop` count keys from a block's `base`."""

    def __init__(
        self,
        k: Kernel,
        op: Attention,
        most: Dim,
        key_size: Dim,
        value_size: Dim,
        mixing: Tiling,
        usual_rows: int = 4,
    ) -> None:
        self.k, self.op, self._usual_rows = k, op, usual_rows
        self.scoring, self.mixing = tallest(k.target, 2), mixing
        # A spare vector lets rows end in whole ones, and puts them in different cache sets.
        self.scores = k.scratch(QUERY_BLOCK, KEY_BLOCK + k.lanes)
        self.rescales = k.scratch(QUERY_BLOCK)
        self.queries = k.scratch(most, key_size)
        self.sums = k.scratch(most, dims.round_up(value_size, mixing.vectors * k.lanes))
        self.peaks, self.totals = k.scratch(most), k.scratch(most)
        self.firsts, self.ends = k.scratch(most, dtype=I64), k.scratch(most, dtype=I64)

    def begin(self, i: Index, query: View, first: Index, end: Index, key_count: Dim) -> None:
        k = self.k
        for j, count in k.vectors(query.shape[0]):
            self.queries.store(i, j, value=query.vector(j, count=count), count=count)
        self._clear(self.sums.at(i), 0, self.sums.shape[1])
        self.peaks[i], self.totals[i] = -math.inf, 0
        self.firsts[i] = self._clamped(first, 0, key_count)
        self.ends[i] = self._clamped(end, self.firsts[i], key_count)

    def blocks(self, rows: Index, key_count: Dim, size: int) -> Iterator[tuple[Index, Index]]:
        """A loop over the blocks that these queries see, each as its base and its count of keys."""
        _, lowest, highest = self._visible(0, rows, 0, key_count)
        for base in self.k.range(lowest - lowest % size, highest, size):
            yield base, self.k.minimum(highest - base, size)

    def attend(
        self, rows: Index, base: Index, count: Index, block: KeyBlock, masks: Sequence[View]
    ) -> None:
        k = self.k
        for top in k.range(0, rows, QUERY_BLOCK):
            height, start, stop = self._visible(
                top, k.minimum(rows - top, QUERY_BLOCK), base, count
            )
            self._score(top, height, start, stop, block)
            for i in k.range(height):
                self._weigh(
                    top, i, base, start, stop, [m.at(top + i).starting(base) for m in masks]
                )
            self._mix(top, height, start, stop, block)

    def finish(self, i: Index, out: View, masks: Sequence[View], key_count: Dim) -> None:
        k, total = self.k, self.totals[i]
        is_zero, scale = k.variable(k.lift(False, BOOL)), k.variable(1 / total)
        # The greatest weight is 1, so only NaN or the lack of a visible key comes here.
        with k.when(~(total > 0)):
            if self.op.zero_nan:
                scale.value = 1
            is_blind = self._is_blind(i, masks) if self.op.zero_blind else False
            is_zero.value = (k.lift(key_count) == 0) | is_blind
        for j, count in k.vectors(out.shape[0]):
            result = k.select(is_zero.value, 0, self.sums.vector(i, j) * scale.value)
            out.store(j, value=result, count=count)

    def _visible(
        self, top: Index, rows: Index, base: Index, count: Index
    ) -> tuple[Index, Index, Index]:
        """How many of these queries to compute, and the span of the `count` keys that they see."""
        if not self.op.bounded:
            return rows, 0, count
        k = self.k
        height, start, stop = k.variable(0), k.variable(count), k.variable(0)
        for i in k.range(rows):
            first, end = self._own_keys(top + i, base, 0, count)
            with k.when(k.lift(first) < end):
                height.value = i + 1
                start.value, stop.value = k.minimum(start.value, first), k.maximum(stop.value, end)
        return height.value, k.minimum(start.value, stop.value), stop.value

    def _score(self, top: Index, height: Index, start: Index, stop: Index, block: KeyBlock) -> None:
        k, tiling = self.k, self.scoring
        first = start // (tiling.vectors * k.lanes) * tiling.vectors
        for vector, vectors in k.runs(first, (stop + k.lanes - 1) // k.lanes, (tiling.vectors, 1)):
            panel = block.key_panel(vector * k.lanes)
            for row, rows in k.runs(0, height, self._heights(tiling)):
                acc, queries = k.tile(rows, vectors), self.queries.starting(top + row)
                self._multiply(acc, [queries.at(i) for i in range(rows)], panel, block, 0)
                acc.store(self.scores.starting(row, vector * k.lanes))

    def _weigh(
        self, top: Index, i: Index, base: Index, start: Index, stop: Index, masks: Sequence[View]
    ) -> None:
        """Turn one row of scores into weights, relative to the query's greatest score so far."""
        k, row, query = self.k, self.scores.at(i), top + i
        first, end = self._own_keys(query, base, start, stop)
        largest = k.variable(k.splat(self.peaks[query]))
        for j, count in k.vectors(first, end):
            logits = k.padded(self._logits(row, masks, j, count), count, -math.inf)
            row.store(j, value=logits)
            largest.value = larger(k, logits, largest.value)
        peak = k.across(largest.value, partial(larger, k))
        # While every score is -inf, the weights must be zeros, since later keys may be visible.
        shift = k.select(peak == -math.inf, 0, peak)
        # The GEMM that follows sums over the keys in float32, so this sum may as well.
        added = k.variable(k.splat(0))
        for j in k.range(first, end, k.lanes):
            weights = decay(k, row.vector(j) - shift)
            row.store(j, value=weights)
            added.value += weights
        self.rescales[i] = 1
        with k.when(self.totals[query] != 0):
            self.rescales[i] = decay(k, self.peaks[query] - shift)
        total = k.fma(self.totals[query], self.rescales[i], k.across(added.value, Expr.__add__))
        self.peaks[query], self.totals[query] = peak, total
        if self.op.bounded:
            for j, count in k.vectors(start, first):
                row.store(j, value=k.splat(0), count=count)
            self._clear(row, end, stop)
        if self.op.zero_nan:
            with k.when(total.is_nan(), rarely=True):
                self.rescales[i] = 0
                self._clear(row, start, stop)

    def _mix(self, top: Index, height: Index, start: Index, stop: Index, block: KeyBlock) -> None:
        k, tiling = self.k, self.mixing
        for column in k.range(0, self.sums.shape[1], tiling.vectors * k.lanes):
            panel = block.value_panel(column).starting(start)
            for row, rows in k.runs(0, height, self._heights(tiling)):
                acc, sums = k.tile(rows, tiling.vectors), self.sums.starting(top + row, column)
                weights, rescales = self.scores.starting(row), self.rescales.starting(row)
                for i, j in acc.cells():
                    acc[i, j] = sums.vector(i, j * k.lanes) * rescales[i]
                lines = [weights.at(i).part(start, stop) for i in range(rows)]
                self._multiply(acc, lines, panel, block, 1)
                acc.store(sums)

    def _multiply(
        self, acc: Tile, rows: Sequence[View], panel: View, block: KeyBlock, part: int
    ) -> None:
        k, line = self.k, self.k.variable(0)
        ahead = panel.offset(block.leads[part]).opaque() if block.leads else None

        def prefetch() -> None:
            for column in range(0, acc.vectors * k.lanes, LINE // panel.dtype.itemsize):
                assert ahead
                ahead.starting(line.value, column).prefetch()
            line.value += 1

        micro_kernel(k, acc, rows, panel, prefetch if ahead else None, read=block.read)

    def _heights(self, tiling: Tiling) -> list[int]:
        return sorted({tiling.rows, self._usual_rows % tiling.rows or 1, 1}, reverse=True)

    def _logits(self, row: View, masks: Sequence[View], j: Index, count: Count) -> Expr:
        vector = row.vector(j) * self.op.scale
        for mask in masks:
            term = mask.vector(j, count=count)
            is_choice = mask.dtype == BOOL
            vector = self.k.select(term, vector, self.op.fill) if is_choice else vector + term
        return vector

    def _is_blind(self, query: Index, masks: Sequence[View]) -> Expr:
        k = self.k
        sees = k.variable(k.lift(False, BOOL))
        for j in k.range(self.firsts[query], self.ends[query]):
            shown = (m[query, j] if m.dtype == BOOL else m[query, j] != -math.inf for m in masks)
            sees.value |= reduce(and_, shown, k.lift(True, BOOL))
        return ~sees.value

    def _own_keys(
        self, query: Index, base: Index, start: Index, stop: Index
    ) -> tuple[Index, Index]:
        if not self.op.bounded:
            return start, stop
        first, end = (self._clamped(x[query] - base, start, stop) for x in (self.firsts, self.ends))
        return first, end

    def _clear(self, row: View, start: Index, stop: Index) -> None:
        for j in self.k.range(start, stop, self.k.lanes):
            row.store(j, value=self.k.splat(0))

    def _clamped(self, index: Index, least: Index, most: Index) -> Expr:
        return self.k.minimum(self.k.maximum(index, least), most)
