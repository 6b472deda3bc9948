"""ONNX's own Attention."""

from __future__ import annotations

import math
from functools import partial

import onnx

from plait import ops
from plait.frontends.onnx.operators import heads, kv_cache
from plait.frontends.onnx.operators.operands import shaped
from plait.frontends.onnx.operators.registry import NoLowering, lowers
from plait.ir import I64, Dim, Value
from plait.ops import Builder


@lowers("Attention", since=24)
def attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    pads_mask: bool = True,
) -> tuple[Value, Value, Value]:
    """It runs unfused with `softcap`, `qk_matmul_output`, or a softmax in another precision."""
    if softmax_precision and (softmax_precision != onnx.TensorProto.FLOAT or q.dtype.itemsize > 4):
        raise NoLowering("a softmax in another precision has no lowering")
    b.need.that(min(left_window_size, right_window_size) >= -1, "a window's size is less than -1")
    b.need.that(not (key_counts and past_k), "nonpad_kv_seqlen cannot be used with past keys")
    flat = q.rank == 3

    def by_head(name: str, x: Value, count: int | None) -> Value:
        if not flat:
            return shaped(b, name, x, None, count, None, None)
        b.need.that(count is not None, "inputs of 3 axes need q_num_heads and kv_num_heads")
        return heads.split_heads(b, name, x, count or 0)

    q = by_head("Q", q, q_num_heads)
    k, v = kv_cache.append(
        b, by_head("K", k, kv_num_heads), by_head("V", v, kv_num_heads), past_k, past_v
    )
    batch, _, queries, _ = q.shape
    keys = k.shape[2]
    masks = [_lengthened(b, mask, keys) if pads_mask else mask] if mask else []
    start: Value | Dim = past_k.shape[2] if past_k else 0
    if key_counts:
        b.need.kind("i", key_counts.type)
        key_counts = b.cast(shaped(b, "nonpad_kv_seqlen", key_counts, batch), I64)
        start = key_counts - b.extents(queries)
    after = 0 if is_causal else right_window_size
    positions = heads.positions_from(b, start, queries)
    bounds = heads.band(b, positions, keys, left_window_size, after, key_counts)
    may_see_nothing = bool(mask or key_counts or left_window_size >= 0)
    y = heads.attend(b, q, k, v, bounds, masks, scale, softcap, may_see_nothing=may_see_nothing)
    return heads.merge_heads(b, y) if flat else y, k, v


# In opset 23, a mask that covers one key broadcasts over all of them.
lowers("Attention")(partial(attention, pads_mask=False))


def _lengthened(b: Builder, mask: Value, keys: Dim) -> Value:
    """A mask that is too short hides the keys past its end."""
    if mask.rank == 0 or mask.shape[-1] == keys:
        return mask
    b.need.at_most(mask.shape[-1], keys, "the mask covers {} keys, but there are {}")
    if mask.dtype.kind in "iu":
        raise NoLowering("a short mask of integers has no lowering")
    hidden = b.constant(False if mask.dtype.kind == "b" else -math.inf, mask.dtype)
    before = (0,) * mask.rank
    return b.apply(ops.Pad(before, (*before[1:], keys - mask.shape[-1])), mask, hidden)
