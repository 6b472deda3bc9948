"""What the formats' attention operators share: the scale, grouped heads and rotary embeddings."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.movement import pieces, stack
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


def rotate(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turn pairs of the leading features by angles of the shape [batch or 1, positions, pairs]."""
    rows, positions, pairs = cos.shape
    cos, sin = (b.reshape(table, (rows, 1, positions, pairs)) for table in (cos, sin))
    b.need.at_most(2 * pairs, x.shape[3], "cannot rotate {} features in heads of {}")
    turned, rest = pieces(b, x, [2 * pairs, x.shape[3] - 2 * pairs])
    if interleaved:
        real, imaginary = (b.apply(ops.Slice(3, start, pairs, 2), turned) for start in (0, 1))
    else:
        real, imaginary = pieces(b, turned, [pairs] * 2)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        parts = [b.reshape(stack(b, parts, 4), turned.shape)]
    return b.apply(ops.Concat(3), *parts, *([] if rest.shape[3] == 0 else [rest]))
