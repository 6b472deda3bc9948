"""The KV cache: how attention operators join past keys and values to the new ones.

Tensors are [batch, heads, positions, features].
"""

from __future__ import annotations

from plait import ops
from plait.frontends.common.positions import floor_divmod, positions, unwrapped
from plait.frontends.onnx.operators.operands import shaped
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import I64, Dim, Value
from plait.ops import Builder
from plait.ops.indexing import ScatterND


def append(
    b: Builder, k: Value, v: Value, past_k: Value | None, past_v: Value | None
) -> tuple[Value, Value]:
    b.need.that((past_k is None) == (past_v is None), "past keys and values must come together")
    if past_k is None or past_v is None:
        return k, v
    past_k = shaped(b, "the past keys", past_k, *k.shape[:2], None, k.shape[3])
    past_v = shaped(b, "the past values", past_v, *v.shape[:2], past_k.shape[2], v.shape[3])
    return b.apply(ops.Concat(2), past_k, k), b.apply(ops.Concat(2), past_v, v)


def with_blank(b: Builder, x: Value) -> Value:
    return b.apply(ops.Pad((0, 0, 0, 0), (0, 0, 1, 0)), x, b.constant(0, x.dtype))


def compacted(b: Builder, joined: Value, starts: Value, held: Dim, capacity: Dim) -> Value:
    """Each row's first `starts` positions, and then those after `held`, the last repeating."""
    slots, starts = positions(b, capacity, 0, 2), b.unsqueeze(starts, 1, 2, 3)
    return _at(b, joined, b.where(slots < starts, slots, slots - starts + b.extents(held)))


def evicted(b: Builder, lengths: Value, capacity: Dim, window: int) -> Value:
    """How many positions a sliding window's cache has dropped. When full, it keeps one window."""
    b.need.that(window > 0, "sliding_window_cache needs a local_window_size")
    b.need.at_most(window, capacity, "a window of {} positions does not fit a cache of {}")
    at_once = b.extents(capacity - window + 1)
    return b.maximum(lengths - window, 0) / at_once * at_once


def without_first(b: Builder, x: Value, counts: Value, capacity: Dim) -> Value:
    """Each row's positions from its count on, the last repeating."""
    return _at(b, x, positions(b, capacity, 0, 2) + b.unsqueeze(counts, 1, 2, 3))


def _at(b: Builder, x: Value, slots: Value) -> Value:
    """`slots` are [batch, 1, positions, 1]. One past the end stands for the last."""
    batch, groups, count, _ = x.shape
    slots = b.minimum(slots, b.extents(count - 1))
    indices = b.apply(ops.Expand((batch, groups, slots.shape[2], 1)), slots)
    return b.apply(ops.GatherND(2), x, indices)


@lowers("TensorScatter")
def tensor_scatter(
    b: Builder,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = b.need.axis(axis, cache.rank)
    b.need.that(axis > 0, "its axis is the batch axis")
    b.need.that(mode in ("linear", "circular"), f"{mode!r} is not a mode")
    b.need.that(update.rank == cache.rank, f"{update.type} cannot update {cache.type}")
    batch, capacity, length = cache.shape[0], cache.shape[axis], update.shape[axis]
    b.need.at_most(length, capacity, "{} steps do not fit a cache of {}")
    steps = positions(b, length, 1, 3)
    if starts:
        b.need.equal(batch, starts.type.size, "expected {} write indices, found {}")
        steps = steps + b.reshape(b.cast(starts, I64), (batch, 1, 1))
    if mode == "circular":
        _, steps = floor_divmod(b, steps, b.extents(capacity))
    else:
        steps = unwrapped(b, steps, capacity)
    columns = (
        b.apply(ops.Expand((batch, length, 1)), column)
        for column in (positions(b, batch, 0, 3), steps)
    )
    order = [0, axis, *(i for i in range(1, cache.rank) if i != axis)]
    indices = b.apply(ops.Concat(2), *columns)
    y = b.apply(ScatterND(), b.transpose(cache, order), indices, b.transpose(update, order))
    return b.transpose(y, map(order.index, range(cache.rank)))
