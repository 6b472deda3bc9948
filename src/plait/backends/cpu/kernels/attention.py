"""Flash attention: two GEMMs around an online softmax, on scores that never leave the cache.

A run of one head's queries packs one block of keys and values at a time, and each
query keeps its greatest score so far, the sum of its weights and their sum of values. Keys that no
query of a tile sees are skipped. Blocks start at fixed positions and hidden keys add exact zeros,
so a query's result does not depend on which queries or how much padding it is computed with.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import and_

from plait.backends.cpu.dsl import Count, Expr, Index, Kernel, View
from plait.backends.cpu.kernels.approximations import decay
from plait.backends.cpu.kernels.gemm import micro_kernel
from plait.backends.cpu.kernels.movement import transpose_square
from plait.backends.cpu.kernels.normalise import larger
from plait.backends.cpu.kernels.tiling import (
    KEY_BLOCK,
    QUERY_BLOCK,
    choose_tiling,
    items_per_head,
    queries_per_run,
    tallest,
)
from plait.ir import BOOL, I64, Dim, dims
from plait.ops import Attention


def attention(
    k: Kernel, out: View, q: View, keys: View, values: View, *limits: View, op: Attention
) -> None:
    """All are matrices under the same leading axes. Masks have the shape of the scores."""
    *heads, query_count, value_size = out.shape
    key_count, key_size = keys.shape[-2:]
    bounds, masks = (limits[:2], limits[2:]) if op.bounded else ((), limits)
    share = dims.call(queries_per_run, query_count, dims.product(heads), k.threads)
    run = _QueryRun(k, op, share, key_size, value_size)

    per_score = key_size + value_size + 32
    parts = dims.ceil_div(query_count, share)
    items = dims.call(items_per_head, parts, k.threads)
    cycles = 500 + dims.ceil_div(query_count, dims.maximum(items, 1)) * key_count * per_score // (
        2 * k.lanes
    )
    flops = 2, key_size + value_size, key_count, *heads, query_count

    def runs() -> Iterator[tuple[list[Index], Index]]:
        """An early run goes with a late one, so that under a causal mask all items are equal."""
        for *head, item in k.work(*heads, items, cycles=cycles, flops=flops):
            mirror = k.lift(parts - 1 - item)
            for turn in k.range(k.select(mirror >= items, 2, 1)):
                yield head, k.select(k.lift(turn) == 0, item, mirror)

    for head, part in runs():
        first, end = k.block(part, share, query_count)
        rows, own_masks = end - first, [mask.at(*head).starting(first) for mask in masks]
        run.begin(q.at(*head).starting(first), rows)
        run.bound([bound.at(*head).starting(first) for bound in bounds], rows, key_count)
        _, lowest, highest = run.visible(0, rows, 0, key_count)
        for base in k.range(lowest - lowest % KEY_BLOCK, highest, KEY_BLOCK):
            count = k.minimum(highest - base, KEY_BLOCK)
            run.pack(keys.at(*head).starting(base), values.at(*head).starting(base), count)
            for top in k.range(0, rows, QUERY_BLOCK):
                left = k.minimum(rows - top, QUERY_BLOCK)
                height, start, stop = run.visible(top, left, base, count)
                run.score(top, height, start, stop)
                for i in k.range(height):
                    mask_rows = [mask.at(top + i).starting(base) for mask in own_masks]
                    run.weigh(top, i, base, start, stop, mask_rows)
                run.mix(top, height, start, stop)
        run.finish(out.at(*head).starting(first), rows, own_masks, key_count)


class _QueryRun:
    """One run's state. `start` and `stop` count keys from the `base` of the packed block."""

    def __init__(self, k: Kernel, op: Attention, most: Dim, key_size: Dim, value_size: Dim) -> None:
        self.k, self.op = k, op
        self.scoring, self.mixing = tallest(k.target, 2), choose_tiling(k.target, value_size)
        key_width, value_width = self.scoring.vectors * k.lanes, self.mixing.vectors * k.lanes
        self.key_panels = k.scratch(KEY_BLOCK // key_width, key_size, key_width)
        panels = dims.ceil_div(value_size, value_width)
        self.value_panels = k.scratch(panels, KEY_BLOCK, value_width)
        # A spare vector lets rows end in whole ones, and puts them in different cache sets.
        self.scores = k.scratch(QUERY_BLOCK, KEY_BLOCK + k.lanes)
        self.rescales = k.scratch(QUERY_BLOCK)
        self.queries, self.sums = k.scratch(most, key_size), k.scratch(most, panels * value_width)
        self.peaks, self.totals = k.scratch(most), k.scratch(most)
        self.firsts, self.ends = k.scratch(most, dtype=I64), k.scratch(most, dtype=I64)

    def begin(self, q: View, rows: Index) -> None:
        k = self.k
        for i in k.range(rows):
            for j, count in k.vectors(q.shape[-1]):
                self.queries.store(i, j, value=q.vector(i, j, count=count), count=count)
            for j in k.range(0, self.sums.shape[1], k.lanes):
                self.sums.store(i, j, value=k.splat(0))
            self.peaks[i], self.totals[i] = -math.inf, 0

    def bound(self, bounds: Sequence[View], rows: Index, key_count: Dim) -> None:
        k = self.k
        for i in k.range(rows):
            first, end = (bound[i, 0] for bound in bounds) if bounds else (0, key_count)
            self.firsts[i] = self._clamped(first, 0, key_count)
            self.ends[i] = self._clamped(end, self.firsts[i], key_count)

    def visible(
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

    def pack(self, keys: View, values: View, count: Index) -> None:
        k, key_width = self.k, self.scoring.vectors * self.k.lanes
        for key in k.range(0, count, k.lanes):
            rows = k.minimum(count - key, k.lanes)
            for feature, left in k.vectors(keys.shape[1]):
                target = self.key_panels.at(key // key_width).starting(feature, key % key_width)
                columns = k.lanes if left is None else left
                transpose_square(k, target, keys.starting(key, feature), rows, columns, whole=True)
        size, width = values.shape[1], self.mixing.vectors * k.lanes
        for key in k.range(count):
            for panel in k.range(self.value_panels.shape[0]):
                for j in range(0, width, k.lanes):
                    column = panel * width + j
                    left = None if size % width == 0 else size - column
                    vector = values.vector(key, column, count=left)
                    self.value_panels.store(panel, key, j, value=vector)

    def score(self, top: Index, height: Index, start: Index, stop: Index) -> None:
        k, tiling = self.k, self.scoring
        first = start // (tiling.vectors * k.lanes) * tiling.vectors
        for vector, vectors in k.runs(first, (stop + k.lanes - 1) // k.lanes, (tiling.vectors, 1)):
            panel = self.key_panels.at(vector // tiling.vectors)
            for row, rows in k.runs(0, height, (tiling.rows, 4, 1)):
                acc, block = k.tile(rows, vectors), self.queries.starting(top + row)
                micro_kernel(k, acc, [block.at(i) for i in range(rows)], panel)
                acc.store(self.scores.starting(row, vector * k.lanes))

    def weigh(
        self, top: Index, i: Index, base: Index, start: Index, stop: Index, masks: Sequence[View]
    ) -> None:
        """Turn one row of scores into weights, relative to the query's greatest score so far."""
        k, row, query = self.k, self.scores.at(i), top + i
        first, end = self._own_keys(query, base, start, stop)
        largest = k.variable(k.splat(self.peaks[query]))
        for j, count in k.vectors(first, end):
            scores = k.padded(self._logits(row, masks, j, count), count, -math.inf)
            row.store(j, value=scores)
            largest.value = larger(k, scores, largest.value)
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

    def mix(self, top: Index, height: Index, start: Index, stop: Index) -> None:
        k, tiling = self.k, self.mixing
        for panel in k.range(self.value_panels.shape[0]):
            for row, rows in k.runs(0, height, (tiling.rows, 4, 1)):
                acc = k.tile(rows, tiling.vectors)
                sums = self.sums.starting(top + row, panel * tiling.vectors * k.lanes)
                weights, rescales = self.scores.starting(row), self.rescales.starting(row)
                for i, j in acc.cells():
                    acc[i, j] = sums.vector(i, j * k.lanes) * rescales[i]
                lines = [weights.at(i).part(start, stop) for i in range(rows)]
                micro_kernel(k, acc, lines, self.value_panels.at(panel).starting(start))
                acc.store(sums)

    def finish(self, out: View, rows: Index, masks: Sequence[View], key_count: Dim) -> None:
        k = self.k
        for i in k.range(rows):
            total, is_zero = self.totals[i], k.variable(k.lift(False, BOOL))
            scale = k.variable(1 / total)
            # The greatest weight is 1, so only NaN or the lack of a visible key comes here.
            with k.when(~(total > 0)):
                if self.op.zero_nan:
                    scale.value = 1
                is_blind = self._is_blind(i, masks) if self.op.zero_blind else False
                is_zero.value = (k.lift(key_count) == 0) | is_blind
            for j, count in k.vectors(out.shape[-1]):
                result = k.select(is_zero.value, 0, self.sums.vector(i, j) * scale.value)
                out.store(i, j, value=result, count=count)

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
