"""Operators that read positions from data. A negative one is an error, as it is in LiteRT."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.frontends.common.positions import positions, unwrapped
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.generators import filled
from plait.frontends.tflite.operators.shapes import require_one_scale
from plait.frontends.tflite.registry import on_stored, plain
from plait.ir import I32, I64, Dim, Value, dims
from plait.ops import Builder
from plait.ops.elementwise import Mod
from plait.ops.indexing import GatherElements, ScatterND
from plait.ops.selection import nonzero
from plait.support.errors import ModelError, UnsupportedError

_SEGMENTS: dict[str, ops.Add | ops.Mul | ops.Min | ops.Max] = {
    "UNSORTED_SEGMENT_SUM": ops.Add(),
    "UNSORTED_SEGMENT_PROD": ops.Mul(),
    "UNSORTED_SEGMENT_MIN": ops.Min(),
    "UNSORTED_SEGMENT_MAX": ops.Max(),
}


def from_the_front(b: Builder, indices: Value, sizes: Sequence[Dim] | Dim) -> Value:
    """A negative index is an error, and does not count from the end."""
    b.need.kind("i", indices.type)
    if indices.data is not None and (indices.data >= 0).all():
        return b.constant(indices.data, I64)
    return unwrapped(b, indices, sizes)


def _addresses(b: Builder, x: Value, indices: Value) -> Value:
    """Each row addresses the first axes of `x`."""
    depth = indices.shape[-1] if indices.rank else 0
    if not isinstance(depth, int) or not 0 < depth <= x.rank:
        raise ModelError(f"{indices.type} cannot address {x.type}")
    return from_the_front(b, indices, x.shape[:depth])


def _require_elements_alike(op: Operation, index: int) -> None:
    quantisation = op.tensor(index).quantisation
    if quantisation and quantisation.is_per_channel:
        raise UnsupportedError("it cannot choose among elements whose scales differ")


@on_stored("GATHER")
def gather(op: Operation) -> Value:
    b, x, indices = op.b, op.input(0), op.input(1)
    _require_elements_alike(op, 0)
    axis, shared = b.need.axis(op.options.axis, x.rank), op.options.batch_dims
    shared += indices.rank if shared < 0 else 0
    b.need.that(0 <= shared <= min(axis, indices.rank), f"it cannot have {shared} batch axes")
    indices = from_the_front(b, indices, x.shape[axis])
    if shared == 0:
        return b.apply(ops.Gather(axis), x, indices)
    x = b.transpose(x, (*range(shared), axis, *range(shared, axis), *range(axis + 1, x.rank)))
    y = b.apply(ops.GatherND(shared), x, b.unsqueeze(indices, indices.rank))
    chosen, outer = indices.rank, indices.rank + axis - shared
    order = (*range(shared), *range(chosen, outer), *range(shared, chosen), *range(outer, y.rank))
    return b.transpose(y, order)


@on_stored("GATHER_ND")
def gather_nd(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    _require_elements_alike(op, 0)
    return b.apply(ops.GatherND(), x, _addresses(b, x, op.input(1)))


@plain("EMBEDDING_LOOKUP")
def embedding_lookup(op: Operation) -> Value:
    b, table = op.b, op.input(1)
    b.need.axis(0, table.rank)
    return b.apply(ops.Gather(0), table, from_the_front(b, op.input(0), table.shape[0]))


@plain("SCATTER_ND")
def scatter_nd(op: Operation) -> Value:
    """Updates of one place add up, so a boolean is true if any of its updates is."""
    b, given = op.b, op.input(1)
    updates = b.cast(given, I32) if given.dtype.kind == "b" else given
    zeros = filled(b, b.constant(0, updates.dtype), op.sizes(2))
    places = _addresses(b, zeros, op.input(0))
    return b.cast(b.apply(ScatterND(combine=ops.Add()), zeros, places, updates), given.dtype)


@plain("SPARSE_TO_DENSE")
def sparse_to_dense(op: Operation) -> Value:
    b, indices = op.b, op.input(0)
    dense = filled(b, op.input(3), op.sizes(1))
    indices = indices if indices.rank == 2 else b.reshape(indices, (indices.type.size, 1))
    values = b.apply(ops.Expand(indices.shape[:1]), op.input(2))
    return b.apply(ScatterND(), dense, _addresses(b, dense, indices), values)


@on_stored("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(op: Operation) -> Value:
    """The starts move so that the update fits. They stay data, and so decide no size."""
    b, x, starts = op.b, op.input(0), op.input(2, 1)
    update = op.input(1, x.rank)
    require_one_scale(op, [0, 1])
    b.need.kind("i", starts.type)
    b.need.equal(x.rank, starts.shape[0], "expected {} starts, found {}")
    room = [size - part for size, part in zip(x.shape, update.shape, strict=True)]
    for size, part in zip(x.shape, update.shape, strict=True):
        b.need.at_most(part, size, "an update of {} does not fit into {}")
    # Axes past the last that the update does not fill are copied whole.
    depth = max((axis + 1 for axis, spare in enumerate(room) if spare != 0), default=0)
    if depth == 0:
        return update
    starts = b.minimum(b.maximum(b.cast(starts, I64), 0), b.extents(room))
    grid = (*update.shape[:depth], 1)
    columns = (b.apply(ops.Expand(grid), positions(b, grid[i], i, depth + 1)) for i in range(depth))
    places = b.apply(ops.Concat(depth), *columns) + b.apply(ops.Slice(0, 0, depth), starts)
    return b.apply(ScatterND(), x, places, update)


@plain("SEGMENT_SUM")
def segment_sum(op: Operation) -> Value:
    b, x, ids = op.b, op.input(0), op.input(1, 1)
    b.need.kind("i", ids.type)
    if ids.data is None:
        (last,) = b.read_sizes(b.maximum(b.apply(ops.ReduceMax((0,)), ids), -1))
    else:
        last = int(ids.data.max(initial=-1))
    zeros = filled(b, b.constant(0, x.dtype), (last + 1, *x.shape[1:]))
    places = _addresses(b, zeros, b.unsqueeze(ids, 1))
    return b.apply(ScatterND(combine=ops.Add()), zeros, places, x)


@plain(*_SEGMENTS)
def unsorted_segments(op: Operation) -> Value:
    """Rows with a negative id are dropped: they go to an extra segment in front."""
    b, x, ids, (count,) = op.b, op.input(0), op.input(1), op.sizes(2, 1)
    b.need.kind("i", ids.type)
    b.need.that(x.dtype.kind in "if", f"it cannot combine elements of {x.dtype}")
    b.need.at_most(0, count, "expected at least {} segments, found {}")
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    neutral = {"SUM": 0, "PROD": 1, "MIN": limits.max, "MAX": limits.min}[op.type.split("_")[-1]]
    start = filled(b, b.constant(neutral, x.dtype), (count + 1, *x.shape[ids.rank :]))
    places = b.unsqueeze(b.maximum(b.cast(ids, I64) + 1, 0), ids.rank)
    y = b.apply(ScatterND(combine=_SEGMENTS[op.type]), start, places, x)
    return b.apply(ops.Slice(0, 1, count), y)


@plain("REVERSE_SEQUENCE")
def reverse_sequence(op: Operation) -> Value:
    b, x, lengths = op.b, op.input(0), op.input(1, 1)
    time, batch = (b.need.axis(axis, x.rank) for axis in (op.options.seq_dim, op.options.batch_dim))
    b.need.that(time != batch, "its sequences lie along its batch axis")
    b.need.kind("i", lengths.type)
    lengths = b.reshape(b.cast(lengths, I64), (x.shape[batch], *[1] * (x.rank - batch - 1)))
    steps = positions(b, x.shape[time], time, x.rank)
    places = b.where(steps < lengths, lengths - 1 - steps, steps)
    return b.apply(GatherElements(time), x, b.apply(ops.Expand(x.shape), places))


@plain("WHERE")
def where(op: Operation) -> Value:
    """The coordinates of the elements that are not zero."""
    b, x = op.b, op.input(0)
    mask = x if x.dtype.kind == "b" else ~b.elementwise(ops.Equal(), x, 0)
    places = b.unsqueeze(nonzero(b, mask), 1)
    strides = [dims.product(x.shape[axis + 1 :]) for axis in range(x.rank)]
    return b.apply(Mod(floored=False), places / b.extents(strides), b.extents(x.shape))
