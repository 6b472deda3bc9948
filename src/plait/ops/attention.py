"""Scaled dot-product attention, with what limits it stated in linear space."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

from plait.ir import BOOL, I32, Value
from plait.ops.builder import Builder
from plait.ops.composites import Composite, Softmax
from plait.ops.elementwise import Equal, IsNaN
from plait.ops.generators import Iota
from plait.ops.movement import Slice
from plait.ops.reduce import ReduceMax


@dataclass(frozen=True)
class Attention(Composite):
    """softmax(scale * q @ k.T) @ v, on [..., positions, features].

    If it is `bounded`, two int64 inputs of the shape [..., queries or 1, 1] follow: the first key
    that each query sees, and the end of those keys. They express causality, sliding windows and
    the lengths of sequences, and let a kernel skip the other keys. Query heads that share their
    keys lie along an axis on which the keys broadcast.

    Further inputs are masks, which change the scores in order: a boolean one replaces them by
    `fill` where it is false, and a float one is added.

    With `zero_nan`, weights that would be NaN (in a row that is wholly masked with -inf, say) are
    zero. `zero_blind` gives zeros only for a query from which every key is hidden, and so hides
    no NaN among the queries or keys. It and `bounded` need a `fill` of -inf.
    """

    scale: float
    fill: float = -math.inf
    zero_nan: bool = False
    zero_blind: bool = False
    bounded: bool = False

    @property
    def is_plain(self) -> bool:
        """Otherwise it decomposes into one that is, which other runtimes can fuse."""
        return not (self.bounded or self.zero_blind)

    def decompose(self, b: Builder, q: Value, k: Value, v: Value, *limits: Value) -> Value:
        if not self.is_plain:
            assert self.fill == -math.inf
            masks = self.dense_masks(b, k, limits)
            y = b.apply(replace(self, bounded=False, zero_blind=False), q, k, v, *masks)
            return zero_blind_queries(b, y, masks) if self.zero_blind else y
        return self.weights(b, q @ b.transpose_matrices(k) * self.scale, limits) @ v

    def dense_masks(self, b: Builder, k: Value, limits: Sequence[Value]) -> Sequence[Value]:
        if not self.bounded:
            return limits
        first, end, *masks = limits
        keys = b.apply(Iota(k.shape[-2]))
        return [*masks, keys < end if first.scalar == 0 else (first <= keys) & (keys < end)]

    def masked(self, b: Builder, scores: Value, masks: Sequence[Value]) -> Value:
        for mask in masks:
            scores = b.where(mask, scores, self.fill) if mask.dtype == BOOL else scores + mask
        return scores

    def weights(self, b: Builder, scores: Value, masks: Sequence[Value]) -> Value:
        weights = b.apply(Softmax(scores.rank - 1), self.masked(b, scores, masks))
        return b.where(b.apply(IsNaN(), weights), 0, weights) if self.zero_nan else weights


def zero_blind_queries(b: Builder, y: Value, masks: Sequence[Value]) -> Value:
    """Attention's result, with zeros for each query from which the masks hide every key."""
    visible = (
        mask if mask.dtype == BOOL else ~b.elementwise(Equal(), mask, -math.inf) for mask in masks
    )
    seen = reduce(and_, visible)
    most = b.apply(ReduceMax((seen.rank - 1,)), b.cast(seen, I32))
    return b.where(most > 0, y, 0)


class Rotary(Composite):
    """Turns feature i of x together with feature i + pairs, by angles of the shape [..., pairs]."""

    def decompose(self, b: Builder, x: Value, cos: Value, sin: Value) -> Value:
        *outer, features = x.shape
        halves = b.reshape(x, (*outer, 2, features // 2))
        cos, sin = (b.unsqueeze(each, each.rank - 1) for each in (cos, sin))
        swapped = b.apply(Slice(x.rank - 1, 1, 2, -1), halves)
        return b.reshape(halves * cos + swapped * (sin * b.constant([[-1], [1]], x.dtype)), x.shape)
