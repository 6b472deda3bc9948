"""The attention and rotary embedding of ONNX Runtime's decoders."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.attention import rotate
from plait.frontends.common.movement import pieces
from plait.frontends.onnx.operators import heads, kv_cache
from plait.frontends.onnx.operators.operands import below, quotient, rows_of, shaped
from plait.frontends.onnx.operators.registry import NoLowering
from plait.frontends.onnx.operators.unschemed import lowers_microsoft
from plait.ir import I64, Dim, Value, dims
from plait.ops import Builder


@lowers_microsoft("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A position outside the tables is an error. As in ONNX Runtime, `scale` has no effect, and
    tables as wide as half a head are read in rows of half `rotary_embedding_dim`.
    """
    flat = x.rank == 3
    cos, sin = _tables(b, cos, sin)
    if flat:
        b.need.that(
            bool(num_heads or not rotary_embedding_dim), "rotary_embedding_dim needs num_heads"
        )
        count = num_heads or quotient(b, x.shape[2], 2 * cos.shape[1], "features of a head")
        x = heads.split_heads(b, "the input", x, count)
    batch, _, length, size = shaped(b, "the input", x, None, None, None, None).shape
    pairs = quotient(b, rotary_embedding_dim or size, 2, "halves")
    rows, width = cos.shape
    complaint = "it turns {} pairs of features, but its tables have {}"
    b.need.zero((width - pairs) * (width - size // 2), complaint, pairs, width)
    if width != pairs:
        start = ops.Slice(0, 0, rows * pairs)
        cos, sin = (
            b.reshape(b.apply(start, b.reshape(t, (rows * width,))), (rows, pairs))
            for t in (cos, sin)
        )
    b.need.kind("i", position_ids.type)
    if position_ids.rank < 2:
        first = b.reshape(b.cast(position_ids, I64), ())
        positions = heads.positions_from(b, first, length)
    else:
        positions = shaped(b, "position_ids", position_ids, batch, length)
    angles = rows_of(b, cos, positions), rows_of(b, sin, positions)
    y = rotate(b, x, *angles, bool(interleaved))
    return heads.merge_heads(b, y) if flat else y


def _tables(b: Builder, cos: Value | None, sin: Value | None) -> tuple[Value, Value]:
    b.need.that(bool(cos and sin), "a rotary embedding needs cos_cache and sin_cache")
    assert cos and sin
    return shaped(b, "cos_cache", cos, None, None), shaped(b, "sin_cache", sin, *cos.shape)


@lowers_microsoft("GroupQueryAttention")
def group_query_attention(
    b: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    seqlens_k: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value, Value, Value]:
    """On a float cache of every position or of a sliding window, which each call copies. It runs
    unfused with `softcap`, `head_sink` or `smooth_softmax`. No norms of queries and keys,
    `query_seqlens` or `output_qk`.
    """
    uncovered = {
        "a window with causal=0": not causal and local_window_size != -1,
        "a quantised cache": (k_quant_type, v_quant_type) != ("NONE", "NONE"),
        "qk_output": qk_output,
        "a bias with sliding_window_cache": sliding_window_cache and attention_bias,
    }
    if form := next((name for name, present in uncovered.items() if present), None):
        raise NoLowering(f"{form} has no lowering")
    before = keys_before(b, local_window_size)
    q, k, v = by_head(b, query, key, value, num_heads, kv_num_heads)
    batch, _, length, _ = q.shape
    b.need.kind("i", total_length.type)
    (total,) = b.read_sizes(b.reshape(total_length, ()))
    b.need.at_most(length, total, "{} new tokens are more than total_sequence_length, which is {}")

    # A cache may be longer than what it holds. A first prompt may be padded on the right.
    held = shaped(b, "past_key", past_k, None, None, None, None).shape[2] if past_k else 0
    most = dims.maximum(total, held)
    b.need.equal(batch, seqlens_k.type.size, "expected {} elements in seqlens_k, found {}")
    ends = below(b, b.reshape(seqlens_k, (batch,)), most) + 1
    starts = b.maximum(ends - b.extents(length), 0)

    # A layer that shares another's cache adds nothing to it.
    added = k.shape[2]
    kept = starts if added == length else b.where(b.extents(added) > 0, starts, ends)

    if do_rotary:
        turns = heads.positions_from(b, starts, length)
        turns = _rotary_positions(b, position_ids, batch, length, total) if position_ids else turns
        q = rotated(b, cos, sin, turns, q, bool(rotary_interleaved))
        turns = turns if added == length else b.apply(ops.Slice(1, 0, added), turns)
        k = rotated(b, cos, sin, turns, k, bool(rotary_interleaved))
    capacity, leaving = most, None
    if sliding_window_cache:
        # From here on, positions count from the first that the past still holds.
        gone, gone_after = (kv_cache.evicted(b, n, held, local_window_size) for n in (starts, ends))
        b.need.equal(length, added, "with sliding_window_cache, {} queries cannot have {} keys")
        starts, ends, kept = starts - gone, ends - gone, kept - gone
        leaving, capacity = gone_after - gone, held + length
    kept = below(b, kept, held + 1)
    k, v = kv_cache.append(b, kv_cache.with_blank(b, k), kv_cache.with_blank(b, v), past_k, past_v)
    k, v = (kv_cache.compacted(b, x, kept, held, capacity) for x in (k, v))

    places = heads.positions_from(b, starts, length)
    bounds = heads.band(b, places, capacity, before, 0 if causal else -1, ends)
    masks = []
    if attention_bias:
        b.need.kind("f", q.type, attention_bias.type)
        bias = shaped(b, "attention_bias", attention_bias, None, None, length, total)
        pad = ops.Pad((0, 0, 0, 0), (0, 0, 0, capacity - total))
        masks.append(b.apply(pad, bias, b.constant(0, bias.dtype)))
    # A bias may hide every key, and so may the window of a query in a prompt's padding.
    may_see_nothing = bool(attention_bias) or local_window_size > 0
    sinks = b.constant([0], q.dtype) if smooth_softmax == 1 else None
    sinks = shaped(b, "head_sink", head_sink, num_heads) if head_sink else sinks
    y = heads.attend(
        b,
        q,
        k,
        v,
        bounds,
        masks,
        scale or None,
        softcap,
        may_see_nothing=may_see_nothing,
        sinks=sinks,
    )
    if leaving:
        k, v = (kv_cache.without_first(b, x, leaving, held) for x in (k, v))
    return heads.merge_heads(b, y), k, v


def keys_before(b: Builder, local_window_size: int) -> int:
    """How many a query sees before its own, or -1 for all."""
    b.need.that(local_window_size == -1 or local_window_size > 0, "its window holds no position")
    return max(local_window_size - 1, -1)


def rotated(
    b: Builder, cos: Value | None, sin: Value | None, positions: Value, x: Value, interleaved: bool
) -> Value:
    cos, sin = (rows_of(b, table, positions) for table in _tables(b, cos, sin))
    return rotate(b, x, cos, sin, interleaved)


def by_head(
    b: Builder, query: Value, key: Value | None, value: Value | None, count: int, groups: int
) -> list[Value]:
    b.need.that(min(count, groups) > 0, f"it cannot have {count} heads in {groups} groups")
    b.need.that((key is None) == (value is None), "key and value must come together")
    if key is None or value is None:
        packed = heads.split_heads(b, "the packed query", query, count + 2 * groups)
        return pieces(b, packed, [count, groups, groups], 1)
    q = heads.split_heads(b, "the query", query, count)
    batch, _, length, size = q.shape
    added = shaped(b, "the key", key, batch, None, None).shape[1]
    b.need.zero(added * (added - length), "expected {} new keys or none, found {}", length, added)
    others = (
        heads.split_heads(b, name, shaped(b, name, x, batch, added, groups * size), groups)
        for name, x in (("the key", key), ("the value", value))
    )
    return [q, *others]


def _rotary_positions(b: Builder, ids: Value, batch: Dim, length: Dim, total: Dim) -> Value:
    """In a first prompt, all rows count on from the very first id."""
    b.need.kind("i", ids.type)
    ids = b.cast(shaped(b, "position_ids", ids, batch, None), I64)
    b.need.at_most(length, ids.shape[1], "{} tokens have only {} position ids")
    ids = ids if ids.shape[1] == length else b.apply(ops.Slice(1, 0, length), ids)
    b.need.at_most(1, ids.type.size, "expected at least {} position id, found {}")
    first = b.apply(ops.Slice(1, 0, 1), b.apply(ops.Slice(0, 0, 1), ids))
    is_prompt = b.apply(ops.Equal(), b.extents(length), b.extents(total))
    return b.where(is_prompt, heads.positions_from(b, first, length), ids)
