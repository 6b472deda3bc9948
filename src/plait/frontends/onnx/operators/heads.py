"""What the attention operators share. Tensors are [batch, heads, positions, features] here."""

from __future__ import annotations

from collections.abc import Sequence

from plait import ops
from plait.frontends.common.attention import grouped_heads, scaled_queries
from plait.frontends.common.movement import pieces, stack
from plait.frontends.onnx.operators.operands import quotient, shaped
from plait.ir import F32, Dim, Value
from plait.ops import Builder
from plait.ops.composites import zero_blind_queries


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


def band(b: Builder, positions: Value, keys: Dim, before: int, after: int) -> list[Value]:
    """The mask, if any, that lets queries see so many keys on each side. -1 is no limit."""
    rows, queries = positions.shape
    ahead = b.apply(ops.Iota(keys)) - b.reshape(positions, (rows, 1, queries, 1))
    sides = [-before <= ahead] if before >= 0 else []
    sides += [ahead <= after] if after >= 0 else []
    return [b.apply(ops.And(), *sides)] if len(sides) == 2 else sides


def leading(b: Builder, counts: Value, keys: Dim) -> Value:
    """The mask that lets each row of the batch see its first so many keys."""
    counts = b.reshape(counts, (*counts.shape, 1, 1, 1))
    return b.cast(b.apply(ops.Iota(keys)), counts.dtype) < counts


def attend(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value],
    scale: float | None,
    softcap: float = 0,
    *,
    may_see_nothing: bool = False,
) -> Value:
    """Masks are as `ops.Attention` takes them, and a query that sees no key gives zeros."""
    b.need.kind("f", q.type, k.type)
    b.need.kind("f", v.type)
    batch, heads, queries, features = q.shape
    k = shaped(b, "the keys", k, batch, None, None, features)
    _, groups, keys, _ = k.shape
    v = shaped(b, "the values", v, batch, groups, keys, None)
    share = quotient(b, heads, groups, "groups of heads")
    dtype, work = q.dtype, q.dtype if q.dtype.itemsize >= 4 else F32

    def grouped(x: Value, outer: Dim, inner: Dim) -> Value:
        x = x if x.dtype.kind == "b" else b.cast(x, work)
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

    q, k, v = grouped(q, groups, share), grouped(k, groups, 1), grouped(v, groups, 1)
    q, scale = scaled_queries(b, q, scale)
    op, masks = ops.Attention(scale), [fitted(mask) for mask in masks]
    y = _capped(b, op, softcap, q, k, v, *masks) if softcap > 0 else b.apply(op, q, k, v, *masks)
    if may_see_nothing:
        y = zero_blind_queries(b, y, masks)
    return b.cast(b.reshape(y, (batch, heads, queries, v.shape[-1])), dtype)


def _capped(
    b: Builder, op: ops.Attention, cap: float, q: Value, k: Value, v: Value, *masks: Value
) -> Value:
    scores = q @ b.transpose_matrices(k)
    scores = b.apply(ops.Tanh(), scores * (op.scale / cap)) * cap
    for mask in masks:
        boolean = mask.dtype.kind == "b"
        scores = b.where(mask, scores, op.fill) if boolean else scores + mask
    return b.apply(ops.Softmax(scores.rank - 1), scores) @ v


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
