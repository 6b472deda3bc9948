"""What the formats' attention operators share: the scale, and grouped-query attention."""

from __future__ import annotations

from plait.ir import Dim, Value
from plait.ops import Builder
from plait.ops.resize import as_real


def scaled_queries(b: Builder, q: Value, scale: float | None) -> tuple[Value, float]:
    """The default is 1 / sqrt(features), which goes into the queries if a call decides it."""
    if scale is not None:
        return q, scale
    if isinstance(features := q.shape[-1], int):
        return q, max(features, 1) ** -0.5
    return q / b.sqrt(as_real(b, features, q.dtype)), 1.0


def grouped_heads(b: Builder, x: Value, groups: Dim, share: Dim) -> Value:
    """The heads that share a key head get an axis of their own, along which the keys broadcast."""
    return b.reshape(x, (*x.shape[:-3], groups, share, *x.shape[-2:]))
