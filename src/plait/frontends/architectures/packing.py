"""Packs a padded batch's tokens end to end, so that no GEMM computes padding."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.movement import flat
from plait.ir import BOOL, I64, Value
from plait.ops import Builder
from plait.ops.cumulative import Cumulative
from plait.ops.selection import nonzero


class Packing:
    """Between [batch, length, ...] and [tokens, ...], for a mask of any pattern.

    Each row's first position is kept even if it is masked, since classifiers read it.
    """

    def __init__(self, b: Builder, attention_mask: Value) -> None:
        self._b, (batch, length) = b, attention_mask.shape
        self.columns = b.apply(ops.Iota(length))
        self.is_token = b.cast(attention_mask, BOOL)
        self._is_kept = self.is_token | (self.columns < 1)
        self._places = nonzero(b, self._is_kept)
        counts = b.apply(Cumulative(0, ops.Add()), flat(b, b.cast(self._is_kept, I64)))
        self._numbers = b.reshape(counts - 1, (batch, length))

    def packed(self, x: Value) -> Value:
        batch, length, *rest = x.shape
        lined_up = self._b.reshape(x, (batch * length, *rest))
        return self._b.apply(ops.Gather(0), lined_up, self._places)

    def padded(self, x: Value) -> Value:
        """The padding repeats the token before it."""
        return self._b.apply(ops.Gather(0), x, self._numbers)

    def padded_with_zeros(self, x: Value) -> Value:
        return self._b.where(self._b.unsqueeze(self._is_kept, 2), self.padded(x), 0)

    def first_tokens(self, x: Value) -> Value:
        b = self._b
        return b.apply(ops.Gather(0), x, flat(b, b.apply(ops.Slice(1, 0, 1), self._numbers)))

    def bounds(self, window: int | None) -> tuple[Value, Value]:
        """Those of `Attention`, for queries in [batch, heads, length, features]."""
        b = self._b
        end = b.apply(ops.ReduceMax((1,)), b.where(self.is_token, self.columns + 1, 0))
        if window is None:
            first = b.constant([[[[0]]]], I64)
        else:
            first = b.unsqueeze(self.columns - window, 0, 1, 3)
            end = b.minimum(end, self.columns + (window + 1))
        return first, b.unsqueeze(b.where(self._is_kept, end, 0), 1, 3)
