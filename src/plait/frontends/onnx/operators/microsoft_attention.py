"""The attention operators of ONNX Runtime's optimised encoders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.frontends.common.movement import pieces, stack
from plait.frontends.common.positions import positions
from plait.frontends.onnx.operators import heads, kv_cache
from plait.frontends.onnx.operators.microsoft_layers import biased
from plait.frontends.onnx.operators.operands import layer, quotient, shaped, sole
from plait.frontends.onnx.operators.registry import NoLowering, NotYetKnown, passes_on, sizes
from plait.frontends.onnx.operators.unschemed import lowers_microsoft
from plait.ir import I64, Dim, Value, dims, elements
from plait.ops import Builder


def self_attention(
    b: Builder,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Value]:
    """Of queries, keys and values that lie side by side."""
    if do_rotary or past_present_share_buffer:
        raise NoLowering("do_rotary and past_present_share_buffer have no lowering")
    widths: Sequence[Dim] = qkv_hidden_sizes
    widths = widths or [quotient(b, projected.shape[2], 3, "projections")] * 3
    valid = len(widths) == 3 and all(width > 0 for width in qkv_hidden_sizes)
    b.need.that(valid, f"expected 3 positive hidden sizes, found {widths}")
    parts = pieces(b, projected, widths)
    q, k, v = (heads.split_heads(b, "a projection", part, num_heads) for part in parts)
    if past:
        past = shaped(b, "past", past, 2, None, None, None, None)
        k, v = kv_cache.append(b, k, v, layer(b, past, 0), layer(b, past, 1))
    if mask and mask.rank == 2 and mask.shape[1] == 1:
        mask = None  # It would be broadcast over the keys, and so is ignored.
    first = k.shape[2] - q.shape[2] if unidirectional else None
    y = _attend(b, q, k, v, mask, mask_filter_value, attention_bias, first, scale)
    # Keys and values of different sizes cannot share one tensor.
    return [y, stack(b, [k, v], 0)] if widths[1] == widths[2] else [y]


@lowers_microsoft("Attention")
@passes_on(self_attention)
def attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **attributes: Any,
) -> Sequence[Value]:
    """No rotary embedding, shared buffer, mask of 4 axes, or mask of 3 * batch + 2 offsets."""
    x = shaped(b, "the input", x, None, None, None)
    projected = biased(b, x @ shaped(b, "weights", weights, None, None), bias)
    return self_attention(b, projected, mask, past, attention_bias, **attributes)


@lowers_microsoft("MultiHeadAttention")
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value]:
    """No shared buffer, cache indirection, `qk` output, or mask of 3 * batch + 2 offsets. The
    past counts even if no present is asked for, where ONNX Runtime then ignores it.
    """
    if key and value:
        parts = [query, key, value]
    elif key:
        parts = [query, *_unpacked(b, "the packed key", key, num_heads, 2)]
    else:
        b.need.that(value is None, "it has a value but no key")
        parts = _unpacked(b, "the packed query", query, num_heads, 3)
    # Keys and values that come by head are a cache, and have had their bias already.
    cached = parts[1].rank == 4
    q, k, v = (
        shaped(b, name, x, None, num_heads, None, None)
        if cached and name != "the query"
        else heads.split_heads(b, name, x, num_heads)
        for name, x in zip(("the query", "the key", "the value"), parts, strict=True)
    )
    if bias:
        widths = [num_heads * x.shape[3] for x in (q, k, v)]
        shifts = pieces(b, shaped(b, "the bias", bias, sum(widths)), widths)
        shifted = [
            x + b.reshape(shift, (num_heads, 1, x.shape[3]))
            for x, shift in zip((q, k, v), shifts, strict=True)
        ]
        q, k, v = (shifted[0], k, v) if cached else shifted
    added = k.shape[2]
    k, v = kv_cache.append(b, k, v, past_k, past_v)
    first = k.shape[2] - added if unidirectional else None
    return _attend(b, q, k, v, mask, mask_filter_value, attention_bias, first, scale), k, v


def _unpacked(b: Builder, name: str, x: Value, count: int, parts: int) -> list[Value]:
    batch, positions, _, _, size = shaped(b, name, x, None, None, count, parts, None).shape
    return [b.reshape(x, (batch, positions, count * size)) for x in pieces(b, x, [1] * parts, 3)]


def _attend(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    penalty: float,
    bias: Value | None,
    first: Dim | None,
    scale: float,
) -> Value:
    """Masked keys get a penalty on their score, so a wholly masked row still attends to them.

    It is causal if the position of the `first` query is given. The last one sees every key.
    """
    batch, _, queries, _ = q.shape
    keys, masks = k.shape[2], []
    if mask:
        # The penalty may be more than float16 holds.
        hidden = b.constant(penalty, elements.wide(q.dtype))
        masks.append(b.where(_visible(b, mask, batch, queries, keys), 0, hidden))
    if bias:
        b.need.kind("f", q.type, bias.type)
        masks.append(shaped(b, "attention_bias", bias, None, None, queries, keys))
    bounds = []
    if first is not None:
        places = heads.positions_from(b, first, queries)
        if first + queries != keys:
            places = b.where(places < b.extents(first + queries - 1), places, b.extents(keys - 1))
        bounds = heads.band(b, places, keys, -1, 0)
    return heads.merge_heads(b, heads.attend(b, q, k, v, bounds, masks, scale or None))


def _visible(b: Builder, mask: Value, batch: Dim, queries: Dim, keys: Dim) -> Value:
    b.need.kind("i", mask.type)
    if mask.rank == 1:
        return _spans(b, mask, batch, keys)
    if mask.rank == 4:
        raise NoLowering("a mask of 4 axes has no lowering")
    rows = (queries,) if mask.rank == 3 else ()
    visible = shaped(b, "the mask", mask, batch, *rows, keys) > 0
    return b.reshape(visible, (batch, 1, queries if rows else 1, keys))


def _spans(b: Builder, offsets: Value, batch: Dim, keys: Dim) -> Value:
    """The offsets are where each row's keys end, and then, optionally, where they start."""
    (count,) = offsets.shape
    if count == batch:
        return heads.leading(b, offsets, keys)
    if count == 3 * batch + 2:
        raise NoLowering("a mask of 3 * batch + 2 offsets has no lowering")
    complaint = "expected a mask of one or two offsets for each of {} rows, found {}"
    b.need.zero((count - batch) * (count - 2 * batch), complaint, batch, count)
    offsets = b.apply(ops.Pad((0,), (2 * batch - count,)), offsets, b.constant(0, offsets.dtype))
    before_end, before_start = (
        heads.leading(b, part, keys) for part in pieces(b, offsets, [batch] * 2)
    )
    return before_end & ~before_start


@lowers_microsoft("RelativePositionBias")
def relative_position_bias(
    b: Builder,
    table: Value,
    query_length: Value,
    key_length: Value,
    *,
    max_distance: int,
    is_bidirectional: int = 0,
) -> Value:
    """T5's. The table is declared as [buckets, heads], and stored as [heads, buckets]."""
    buckets, count = shaped(b, "bias_table", table, None, None).shape
    if not isinstance(buckets, int):
        raise NotYetKnown(table, "shape")
    table = b.reshape(table, (count, buckets))
    queries, keys = (sizes(b, sole(b, n, "a length"))[0] for n in (query_length, key_length))
    b.need.at_most(0, dims.minimum(queries, keys), "expected lengths of at least {}, found {}")
    ahead = positions(b, dims.maximum(keys, 0)) - positions(b, dims.maximum(queries, 0), 0, 2)
    side = buckets // 2 if is_bidirectional else buckets
    exact = side // 2
    b.need.that(0 < exact < max_distance, f"{buckets} buckets do not span {max_distance} positions")
    distance = b.apply(ops.Abs(), ahead) if is_bidirectional else b.maximum(-ahead, 0)
    # Where each bucket starts: one position apart at first, and then in geometric steps.
    growth = (max_distance / exact) ** (np.arange(side - exact) / (side - exact))
    starts = np.concatenate([np.arange(1, exact), np.ceil((exact * growth).round(6))])
    has_passed = b.constant(starts.astype(I64)) <= b.unsqueeze(distance, 2)
    bucket = b.squeeze(b.apply(ops.ReduceSum((2,)), b.cast(has_passed, I64)), 2)
    bucket = b.where(ahead > 0, bucket + side, bucket) if is_bidirectional else bucket
    return b.unsqueeze(b.apply(ops.Gather(1), table, bucket), 0)
