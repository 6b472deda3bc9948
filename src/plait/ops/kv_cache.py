"""A paged KV cache, which a decoder updates in place.

The cache is [pages, layers, 2, heads, PAGE * features]: keys, then values. A page's values are
[PAGE, features]. Its keys are [PAGE / KEY_PANEL, features, KEY_PANEL], as a GEMM wants them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait.ir import F32, I64, Array, Needs, TensorType, Value
from plait.ops.attention import Attention
from plait.ops.builder import Builder
from plait.ops.composites import Composite
from plait.ops.conversion import widened
from plait.ops.generators import Iota
from plait.ops.indexing import Gather, checked_indices
from plait.ops.movement import Slice
from plait.ops.pages import KEY_PANEL as KEY_PANEL
from plait.ops.pages import PAGE as PAGE
from plait.ops.primitive import Primitive


@dataclass(frozen=True)
class WriteKv(Primitive):
    """The cache with keys and values of [tokens, heads, features] at their `slots`.

    A slot is a page's number times `PAGE`, plus a place in it. Of equal slots, the last one counts.
    """

    layer: int
    reads_bits = True

    def infer(
        self, need: Needs, cache: TensorType, k: TensorType, v: TensorType, slots: TensorType
    ) -> TensorType:
        need.kind("f", cache)
        need.that(k == v and k.dtype == F32 and k.rank == 3, f"cannot cache {k} and {v}")
        tokens, heads, features = k.shape
        need.that(slots == TensorType(I64, (tokens,)), f"expected a slot for each of {k}")
        need.that(cache.shape[2:] == (2, heads, PAGE * features), f"{cache} cannot hold {k}")
        need.at_most(self.layer + 1, cache.shape[1], "expected at least {} layers, found {}")
        return cache

    def evaluate(self, cache: Array, k: Array, v: Array, slots: Array) -> Array:
        result, (_, heads, features) = cache.copy(), k.shape
        pages, places = np.divmod(checked_indices(slots, len(cache) * PAGE), PAGE)
        outer = *cache.shape[:3], heads
        keys = result.reshape(*outer, PAGE // KEY_PANEL, features, KEY_PANEL)
        keys[pages, self.layer, 0, :, places // KEY_PANEL, :, places % KEY_PANEL] = k
        result.reshape(*outer, PAGE, features)[pages, self.layer, 1, :, places] = v
        return result


@dataclass(frozen=True)
class PagedAttention(Composite):
    """Attention of queries [tokens, heads, share, features], where `share` of them use each head.

    Row `sequences[token]` of `tables` lists the pages of a token's sequence. The token sees the
    positions in it from `first[token]` up to `end[token]`, and gives zeros if there are none.
    """

    layer: int
    scale: float

    def decompose(
        self,
        b: Builder,
        q: Value,
        cache: Value,
        tables: Value,
        sequences: Value,
        first: Value,
        end: Value,
    ) -> Value:
        (tokens, heads, _, features), count = q.shape, tables.shape[1]
        own_layer = b.apply(Slice(1, self.layer, 1), cache)
        held = widened(b, b.apply(Gather(0), own_layer, b.apply(Gather(0), tables, sequences)))
        k, v = (b.apply(Slice(3, part, 1), held) for part in range(2))
        k = b.reshape(k, (tokens, count, heads, PAGE // KEY_PANEL, features, KEY_PANEL))
        v = b.reshape(v, (tokens, count, heads, PAGE, features))
        shape = tokens, heads, count * PAGE, features
        k = b.reshape(b.transpose(k, (0, 2, 1, 3, 5, 4)), shape)
        v = b.reshape(b.transpose(v, (0, 2, 1, 3, 4)), shape)
        first, end = (b.unsqueeze(bound, 1, 2, 3) for bound in (first, end))
        # What has not been written may be NaN, which a weight of zero would not hide.
        v = b.where(b.unsqueeze(b.apply(Iota(count * PAGE)), 1) < end, v, 0)
        return b.apply(Attention(self.scale, zero_blind=True, bounded=True), q, k, v, first, end)
