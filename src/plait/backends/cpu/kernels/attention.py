"""Fused attention: two GEMMs around a softmax, with the scores never leaving the cache.

A block of queries keeps whole rows of scores. That needs no rescaling, unlike an online softmax,
and rounds as the unfused graph does, which decides what a wholly masked row gives.
"""

from __future__ import annotations

from functools import partial

from plait.backends.cpu.dsl import Count, Expr, Index, Kernel, View
from plait.backends.cpu.kernels.gemm import micro_kernel
from plait.backends.cpu.kernels.movement import transpose_square
from plait.backends.cpu.kernels.normalise import exponentiate
from plait.backends.cpu.kernels.tiling import QUERY_BLOCK, choose_tiling, queries_per_item, tallest
from plait.ir import BOOL, dims
from plait.ops import Attention


def attention(
    k: Kernel, out: View, q: View, keys: View, values: View, *masks: View, op: Attention
) -> None:
    """All are matrices under the same leading axes. Masks have the shape of the scores."""
    *heads, query_count, value_size = out.shape
    key_count, key_size = keys.shape[-2:]
    lanes = k.lanes
    scoring, mixing = tallest(k.target, 2), choose_tiling(k.target, value_size)
    key_width, value_width = scoring.vectors * lanes, mixing.vectors * lanes
    key_panels = k.scratch(dims.ceil_div(key_count, key_width), key_size, key_width)
    value_panels = k.scratch(dims.ceil_div(value_size, value_width), key_count, value_width)
    # One more vector than needed keeps rows of 2**n floats out of each other's cache sets.
    scores = k.scratch(QUERY_BLOCK, dims.round_up(key_count, key_width) + lanes)
    queries, scales = k.scratch(QUERY_BLOCK, key_size), k.scratch(QUERY_BLOCK)

    def score(rows: Index) -> None:
        for vector, vectors in k.runs(0, dims.ceil_div(key_count, lanes), (scoring.vectors, 1)):
            panel = key_panels.at(vector // scoring.vectors)
            for row, height in k.runs(0, rows, (scoring.rows, 4, 1)):
                acc = k.tile(height, vectors)
                block = queries.starting(row)
                micro_kernel(k, acc, [block.at(i) for i in range(height)], panel)
                acc.store(scores.starting(row, vector * lanes))

    def logits(row: View, mask_rows: list[View], i: Index, count: Count) -> Expr:
        vector = row.vector(i) * op.scale
        for mask in mask_rows:
            term = mask.vector(i, count=count)
            vector = k.select(term, vector, op.fill) if mask.dtype == BOOL else vector + term
        return vector

    def weigh(rows: Index, block_masks: list[View]) -> None:
        for i in k.range(rows):
            row = scores.at(i).part(0, key_count)
            # The GEMM that follows sums over the keys in float32, so this sum may as well.
            masked = partial(logits, row, [mask.at(i) for mask in block_masks])
            total = exponentiate(k, row, masked, plain_sum=True)
            # The largest weight is 1, so the sum is less only when there are no keys.
            scales[i] = 1 / k.maximum(total, 1)
            if op.zero_nan:
                with k.when(total.is_nan()):
                    scales[i] = 1
                    for j in k.range(0, key_count, lanes):
                        row.store(j, value=k.splat(0))

    def mix(rows: Index, result: View) -> None:
        for panel in k.range(value_panels.shape[0]):
            for row, height in k.runs(0, rows, (mixing.rows, 4, 1)):
                acc = k.tile(height, mixing.vectors)
                block = scores.starting(row)
                lines = [block.at(i).part(0, key_count) for i in range(height)]
                micro_kernel(k, acc, lines, value_panels.at(panel))
                for i, j in acc.cells():
                    column = panel * value_width + j * lanes
                    count = None if value_size % value_width == 0 else value_size - column
                    scaled = acc[i, j] * scales.starting(row)[i]
                    result.starting(row).store(i, column, value=scaled, count=count)

    share = dims.call(queries_per_item, query_count, dims.product(heads), k.threads)
    cycles = 500 + dims.minimum(share, query_count) * key_count * (key_size + value_size + 32) // (
        2 * lanes
    )
    flops = 2, key_size + value_size, key_count, *heads, query_count
    for *head, part in k.work(
        *heads, dims.ceil_div(query_count, share), cycles=cycles, flops=flops
    ):
        _pack_keys(k, key_panels, keys.at(*head))
        _pack_values(k, value_panels, values.at(*head))
        first, end = k.block(part, share, query_count)
        for top in k.range(first, end, QUERY_BLOCK):
            rows = k.minimum(end - top, QUERY_BLOCK)
            for i in k.range(rows):
                for j, count in k.vectors(key_size):
                    queries.store(i, j, value=q.vector(*head, top + i, j, count=count), count=count)
            score(rows)
            weigh(rows, [mask.at(*head).starting(top) for mask in masks])
            mix(rows, out.at(*head).starting(top))


def _pack_keys(k: Kernel, panels: View, keys: View) -> None:
    key_count, key_size = keys.shape
    width = panels.shape[-1]
    for key in k.range(0, key_count, k.lanes):
        rows = k.minimum(key_count - key, k.lanes)
        for feature, count in k.vectors(key_size):
            target = panels.at(key // width).starting(feature, key % width)
            source = keys.starting(key, feature)
            transpose_square(
                k, target, source, rows, k.lanes if count is None else count, whole=True
            )


def _pack_values(k: Kernel, panels: View, values: View) -> None:
    key_count, value_size = values.shape
    width = panels.shape[-1]
    assert isinstance(width, int)
    for panel in k.range(panels.shape[0]):
        for key in k.range(key_count):
            for j in range(0, width, k.lanes):
                column = panel * width + j
                count = None if value_size % width == 0 else value_size - column
                panels.store(panel, key, j, value=values.vector(key, column, count=count))
