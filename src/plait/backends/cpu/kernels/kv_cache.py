"""Writes to a paged KV cache, and attends to it. A page is one block of flash attention."""

from __future__ import annotations

from functools import partial
from itertools import pairwise

import numpy as np

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.backends.cpu.kernels.conversion import cast, widen
from plait.backends.cpu.kernels.indexing import position
from plait.backends.cpu.kernels.online_softmax import KeyBlock, QueryRun
from plait.backends.cpu.kernels.tiling import KEY_BLOCK, tallest, tokens_per_item
from plait.ir import F32, dims
from plait.ops import Attention
from plait.ops.kv_cache import KEY_PANEL, PAGE

assert PAGE <= KEY_BLOCK
_FLOAT16 = np.dtype(np.float16)


def copy_unless_same(k: Kernel, out: View, x: View) -> None:
    for _ in k.work(1, cycles=1, touches=(out.at(0),)):
        with k.when(out.address != x.address):
            for i, count in k.vectors(out.shape[0]):
                out.store(i, value=x.vector(i, count=count), count=count)


def write_kv(k: Kernel, keys: View, values: View, new_k: View, new_v: View, slots: View) -> None:
    tokens, heads, features = new_k.shape

    def stored(x: Expr) -> Expr:
        return x if keys.dtype == F32 else cast(k, x, _FLOAT16)

    for (head,) in k.work(heads, cycles=2 * tokens * features, touches=(new_k, new_v)):
        for token in k.range(tokens):
            slot = position(k, slots[token], keys.shape[0] * PAGE)
            page, place = slot // PAGE, slot % PAGE
            column = keys.at(page, head, place // KEY_PANEL).starting(0, place % KEY_PANEL)
            for j, count in k.vectors(features):
                value = stored(new_v.vector(token, head, j, count=count))
                values.store(page, head, place, j, value=value, count=count)
                key = stored(new_k.vector(token, head, j, count=count))
                for lane in range(k.lanes) if count is None else k.range(count):
                    column[j + lane, 0] = key.lane(lane)


def paged_attention(
    k: Kernel,
    out: View,
    q: View,
    keys: View,
    values: View,
    tables: View,
    sequences: View,
    firsts: View,
    ends: View,
    *,
    scale: float,
) -> None:
    """The queries that share a head, and a sequence's neighbouring tokens, share each pass."""
    tokens, heads = q.shape[:2]
    share, features = dims.known(q.shape[2:])
    per_item, room = dims.call(tokens_per_item, tokens, share), tables.shape[1] * PAGE
    widths = range(k.target.registers // 8, 0, -1)
    mixing = tallest(k.target, next(n for n in widths if features % (n * k.lanes) == 0))
    op = Attention(scale, zero_blind=True, bounded=True)
    run = QueryRun(k, op, per_item * share, features, features, mixing, usual_rows=share)
    read = None if keys.dtype == F32 else partial(widen, k, source=_FLOAT16)

    def page_block(page: Index, next_page: Index, head: Index) -> KeyBlock:
        """Its values are fetched while its keys are read, and the next keys during its values."""
        order = keys.at(page, head), values.at(page, head), keys.at(next_page, head)
        # A distance backwards wraps around, and so comes right when it is added to an address.
        to_values, to_keys = (
            (later.address - view.address) // keys.dtype.itemsize for view, later in pairwise(order)
        )

        def key_panel(key: Index) -> View:
            return keys.at(page, head, key // KEY_PANEL).starting(0, key % KEY_PANEL)

        value_panel = partial(values.at(page, head).starting, 0)
        return KeyBlock(key_panel, value_panel, read, (to_values, to_keys))

    def attend(head: Index, first: Index, count: Index) -> None:
        for i in k.range(rows := count * share):
            token = first + i // share
            run.begin(i, q.at(token, head, i % share), firsts[token], ends[token], room)
        table = tables.at(position(k, sequences[first], tables.shape[0]))
        for base, keys_here in run.blocks(rows, room, PAGE):
            page = position(k, table[base // PAGE], keys.shape[0])
            next_page = table[k.minimum(base // PAGE + 1, tables.shape[1] - 1)]
            run.attend(rows, base, keys_here, page_block(page, next_page, head), ())
        for i in k.range(rows):
            run.finish(i, out.at(first + i // share, head, i % share), (), room)

    cycles = 500 + per_item * share * room * features // k.lanes
    flops = 4, features, room, *q.shape[:3]
    grid = heads, dims.ceil_div(tokens, per_item)
    for head, part in k.work(*grid, cycles=cycles, flops=flops, touches=(out, q)):
        first, end = k.block(part, per_item, tokens)
        start = k.variable(first)
        for token in k.range(first, end):
            following = k.minimum(token + 1, end - 1)
            with k.when((following == token) | (sequences[following] != sequences[token])):
                attend(head, start.value, token + 1 - start.value)
                start.value = token + 1
