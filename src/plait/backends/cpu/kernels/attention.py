"""Flash attention on tensors with any strides.

A run of one head's queries packs one block of keys and values at a time.
"""

from __future__ import annotations

from collections.abc import Iterator

from plait.backends.cpu.dsl import Index, Kernel, View
from plait.backends.cpu.kernels.movement import transpose_square
from plait.backends.cpu.kernels.online_softmax import KeyBlock, QueryRun
from plait.backends.cpu.kernels.tiling import (
    KEY_BLOCK,
    choose_tiling,
    items_per_head,
    queries_per_run,
)
from plait.ir import dims
from plait.ops import Attention


def attention(
    k: Kernel, out: View, q: View, keys: View, values: View, *limits: View, op: Attention
) -> None:
    """All are matrices under the same leading axes. Masks have the shape of the scores."""
    *heads, query_count, value_size = out.shape
    key_count, key_size = keys.shape[-2:]
    bounds, masks = (limits[:2], limits[2:]) if op.bounded else ((), limits)
    share = dims.call(queries_per_run, query_count, dims.product(heads), k.threads)
    run = QueryRun(k, op, share, key_size, value_size, choose_tiling(k.target, value_size))
    key_width, value_width = run.scoring.vectors * k.lanes, run.mixing.vectors * k.lanes
    key_panels = k.scratch(KEY_BLOCK // key_width, key_size, key_width)
    value_panels = k.scratch(dims.ceil_div(value_size, value_width), KEY_BLOCK, value_width)
    packed = KeyBlock(
        lambda key: key_panels.at(key // key_width),
        lambda column: value_panels.at(column // value_width),
    )

    per_score = key_size + value_size + 32
    parts = dims.ceil_div(query_count, share)
    items = dims.call(items_per_head, parts, k.threads)
    per_item = dims.ceil_div(query_count, dims.maximum(items, 1))
    cycles = 500 + per_item * key_count * per_score // (2 * k.lanes)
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
        for i in k.range(rows):
            lowest, highest = [bound[*head, first + i, 0] for bound in bounds] or (0, key_count)
            run.begin(i, q.at(*head, first + i), lowest, highest, key_count)
        for base, count in run.blocks(rows, key_count, KEY_BLOCK):
            _pack_keys(k, key_panels, keys.at(*head).starting(base), count)
            _pack_values(k, value_panels, values.at(*head).starting(base), count)
            run.attend(rows, base, count, packed, own_masks)
        for i in k.range(rows):
            run.finish(i, out.at(*head, first + i), own_masks, key_count)


def _pack_keys(k: Kernel, panels: View, keys: View, count: Index) -> None:
    width = panels.shape[-1]
    for key in k.range(0, count, k.lanes):
        rows = k.minimum(count - key, k.lanes)
        for feature, left in k.vectors(keys.shape[1]):
            target = panels.at(key // width).starting(feature, key % width)
            columns = k.lanes if left is None else left
            transpose_square(k, target, keys.starting(key, feature), rows, columns, whole=True)


def _pack_values(k: Kernel, panels: View, values: View, count: Index) -> None:
    size, (width,) = values.shape[1], dims.known(panels.shape[-1:])
    for key in k.range(count):
        for panel in k.range(panels.shape[0]):
            for j in range(0, width, k.lanes):
                column = panel * width + j
                left = None if size % width == 0 else size - column
                panels.store(panel, key, j, value=values.vector(key, column, count=left))
