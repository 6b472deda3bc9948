"""Rules that restate ops in terms of those that cuDNN and the generated kernels have."""

from __future__ import annotations

from dataclasses import replace

from plait import ops
from plait.backends.cuda.ops import Windows
from plait.ir import I64, Dim, Value, dims
from plait.ops import Builder
from plait.ops.reduce import lowest
from plait.ops.resize import Resample
from plait.ops.sampling import clamped
from plait.ops.window import ConvTranspose
from plait.passes.patterns import op, var
from plait.passes.rewrite import rule

# Each element of a concatenation tests every part.
_MOST_PARTS = 8

x, filters = var("x"), var("filters")


@rule(op(ops.Pool, x, name="pool"))
def pool_as_reduction(b: Builder, root: Value, x: Value, pool: ops.Pool) -> Value:
    taps = tuple(range(x.rank, x.rank + len(pool.window)))

    def reduced(kind: type[ops.Reduce], y: Value, fill: float) -> Value:
        return b.apply(kind(taps), b.apply(Windows(pool.window), y, b.constant(fill, y.dtype)))

    if isinstance(pool, ops.MaxPool):
        y = reduced(ops.ReduceMax, x, lowest(x.dtype))
    elif all(sweep.before == sweep.after == 0 for sweep in pool.window):
        y = reduced(ops.ReduceMean, x, 0)
    else:
        ones = b.apply(ops.Expand((1, 1, *x.shape[2:])), b.constant(1, x.dtype))
        y = reduced(ops.ReduceSum, x, 0) / reduced(ops.ReduceSum, ones, 0)
    return b.reshape(y, root.shape)


@rule(op(Resample, name="resample"))
def resample_as_gathers(b: Builder, root: Value, resample: Resample) -> Value:
    assert root.node
    y, *tables = root.node.inputs
    weights = tables[len(resample.axes) :]
    for i, axis in enumerate(resample.axes):
        shape = (*y.shape[:axis], tables[i].shape[0], *y.shape[axis + 1 :])
        after = (1,) * (y.rank - axis - 1)
        y = b.apply(ops.Gather(axis), y, clamped(b, b.cast(tables[i], I64), y.shape[axis]))
        if weights:
            weight = b.reshape(weights[i], weights[i].shape + after)
            shares = b.where(b.elementwise(ops.Equal(), weight, 0), 0, y * weight)
            y = b.apply(ops.ReduceSum((axis + 1,)), shares)
        y = b.reshape(y, shape)
    return y


@rule(op(ops.Conv, x, filters, name="conv"))
def pad_unevenly_first(b: Builder, x: Value, filters: Value, conv: ops.Conv) -> Value | None:
    """cuDNN pads both ends of an axis alike."""
    if all(sweep.before == sweep.after for sweep in conv.window):
        return None
    before, after = zip((0, 0), (0, 0), *((s.before, s.after) for s in conv.window), strict=True)
    padded = b.apply(ops.Pad(before, after), x, b.constant(0, x.dtype))
    return b.apply(_unpadded(conv), padded, filters)


@rule(op(ConvTranspose, x, filters, name="conv"))
def cut_afterwards(
    b: Builder, root: Value, x: Value, filters: Value, conv: ConvTranspose
) -> Value | None:
    """Its padding may differ between the ends, and be negative."""
    if conv == _unpadded(conv):
        return None

    def added(amount: Dim) -> Dim:
        return dims.maximum(-amount, 0)

    ends = [(0, 0), (0, 0), *((added(s.before), added(s.after)) for s in conv.window)]
    y = b.apply(_unpadded(conv), x, filters)
    y = b.apply(ops.Pad(*zip(*ends, strict=True)), y, b.constant(0, x.dtype))
    for axis, sweep in enumerate(conv.window, 2):
        y = b.apply(ops.Slice(axis, dims.maximum(sweep.before, 0), root.shape[axis]), y)
    return y


def _unpadded(conv: ops.Conv | ConvTranspose) -> ops.Conv | ConvTranspose:
    return replace(conv, window=tuple(replace(s, before=0, after=0) for s in conv.window))


@rule(op(ops.Concat, name="concat"))
def concatenate_in_stages(b: Builder, root: Value, concat: ops.Concat) -> Value | None:
    assert root.node
    parts = root.node.inputs
    if len(parts) <= _MOST_PARTS:
        return None
    starts = range(0, len(parts), _MOST_PARTS)
    return b.apply(concat, *(b.apply(concat, *parts[i : i + _MOST_PARTS]) for i in starts))


RULES = (
    pool_as_reduction,
    resample_as_gathers,
    pad_unevenly_first,
    cut_afterwards,
    concatenate_in_stages,
)
