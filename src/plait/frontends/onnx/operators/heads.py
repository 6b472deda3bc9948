"""What the attention operators share. Tensors are [batch, heads, positions, features] here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from plait import ops
from plait.frontends.common.attention import grouped_heads, scaled_queries
from plait.frontends.common.movement import expanded
from plait.frontends.onnx.operators.operands import quotient, shaped
from plait.ir import BOOL, F32, I64, Dim, Value
from plait.ops import Builder
from plait.ops.attention import zero_blind_queries

# A wider window hides nothing, and might overflow.
_ANY_LENGTH = 2**56


def split_heads(b: Builder, name: str, x: Value, heads: Dim) -> Value:
    """From [batch, positions, heads * features]."""
    batch, positions, width = shaped(b, name, x, None, None, None).shape
    x = b.reshape(x, (batch, positions, heads, quotient(b, width, heads, "heads")))
    return b.transpose(x, (0, 2, 1, 3))


def merge_heads(b: Builder, x: Value) -> Value:
    batch, heads, positions, features = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, positions, heads * features))


def positions_from(b: Builder, start: Value | Dim, count: Dim) -> Value:
    """[batch or 1, count], from one start or one per row of the batch."""
    start = start if isinstance(start, Value) else b.extents(start)
    return b.reshape(start, (start.type.size, 1)) + b.apply(ops.Iota(count))


def band(
    b: Builder, positions: Value, keys: Dim, before: int, after: int, counts: Value | None = None
) -> list[Value]:
    """Attention's bounds, if it needs any, for queries that see so many keys on each side.

    -1 is no limit. Each row of the batch has only its first `counts` keys.
    """
    if before < 0 and after < 0 and not counts:
        return []
    at = b.unsqueeze(positions, 1, 3)
    ends = [at + (min(after, _ANY_LENGTH) + 1)] if after >= 0 else []
    ends += [b.unsqueeze(counts, 1, 2, 3)] if counts else []
    first = at - min(before, _ANY_LENGTH) if before >= 0 else b.constant(0, I64)
    return [first, reduce(b.minimum, ends) if ends else b.extents(keys)]


def leading(b: Builder, counts: Value, keys: Dim) -> Value:
    """The mask that lets each row of the batch see its first so many keys."""
    counts = b.reshape(counts, (*counts.shape, 1, 1, 1))
    return b.cast(b.apply(ops.Iota(keys)), counts.dtype) < counts


def attend(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    bounds: Sequence[Value],
    masks: Sequence[Value],
    scale: float | None,
    softcap: float = 0,
    *,
    may_see_nothing: bool = False,
    sinks: Value | None = None,
) -> Value:
    """Bounds and masks are those of `ops.Attention`. A query that sees no key gives zeros.

    `sinks` has a score for each head, which takes part in the softmax but has no value.
    """
    b.need.kind("f", q.type, k.type)
    b.need.kind("f", v.type)
    batch, heads, queries, features = q.shape
    k = shaped(b, "the keys", k, batch, None, None, features)
    _, groups, keys, _ = k.shape
    v = shaped(b, "the values", v, batch, groups, keys, None)
    share = quotient(b, heads, groups, "groups of heads")
    dtype, work = q.dtype, q.dtype if q.dtype.itemsize >= 4 else F32

    def grouped(x: Value, outer: Dim, inner: Dim) -> Value:
        return x if share == 1 else grouped_heads(b, x, outer, inner)

    def fitted(mask: Value) -> Value:
        b.need.that(mask.rank <= 4, f"expected a mask of at most 4 axes, found {mask.type}")
        mask = b.reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
        whole = (batch, heads, queries, keys)
        for found, size in zip(mask.shape, whole, strict=True):
            b.need.zero((found - 1) * (found - size), "cannot broadcast {} to {}", found, size)
        shape = [1 if found == 1 else size for found, size in zip(mask.shape, whole, strict=True)]
        mask = b.reshape(b.apply(ops.Expand(tuple(shape)), mask), shape)
        return grouped(mask, *((1, 1) if shape[1] == 1 else (groups, share)))

    q, k, v, *masks = (x if x.dtype == BOOL else b.cast(x, work) for x in (q, k, v, *masks))
    q, k, v = grouped(q, groups, share), grouped(k, groups, 1), grouped(v, groups, 1)
    q, scale = scaled_queries(b, q, scale)
    op = ops.Attention(scale, zero_blind=may_see_nothing, bounded=bool(bounds))
    limits = [fitted(each) for each in (*bounds, *masks)]
    if softcap > 0 or sinks:
        sinks = sinks and fitted(b.cast(b.unsqueeze(sinks, 1, 2), work))
        y = _unfused(b, op, softcap, sinks, q, k, v, *limits)
    else:
        y = b.apply(op, q, k, v, *limits)
    return b.cast(b.reshape(y, (batch, heads, queries, v.shape[-1])), dtype)


def _unfused(b: Builder, op: ops.Attention, cap: float, sinks: Value | None, *xs: Value) -> Value:
    q, k, v, *limits = xs
    scores = q @ b.transpose_matrices(k)
    scores = b.apply(ops.Tanh(), scores * (op.scale / cap)) * cap if cap > 0 else scores * op.scale
    masks = op.dense_masks(b, k, limits)
    if sinks:
        last, scores = scores.rank - 1, op.masked(b, scores, masks)
        scores = b.apply(ops.Concat(last), scores, expanded(b, sinks, (*scores.shape[:-1], 1)))
        return b.apply(ops.Slice(last, 0, k.shape[-2]), b.apply(ops.Softmax(last), scores)) @ v
    y = op.weights(b, scores, masks) @ v
    return zero_blind_queries(b, y, masks) if op.zero_blind else y
