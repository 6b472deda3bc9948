"""Reductions, running totals, and the operators that rank elements."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.formulas import running
from plait.frontends.common.movement import flipped
from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.shapes import require_one_scale
from plait.frontends.tflite.registry import on_stored, plain
from plait.ir import BOOL, I32, I64, Value, dims, elements
from plait.ops.cumulative import Cumulative
from plait.ops.indexing import GatherElements
from plait.ops.reduce import ReduceProd
from plait.ops.selection import ArgExtreme, ArgSort


def reduced_axes(op: Operation) -> tuple[int, ...]:
    """Each once, in order. An empty list reduces nothing."""
    rank = op.input(0).rank
    axes = op.integers(1)
    return tuple(sorted({op.b.need.axis(axis, rank) for axis in axes})) if rank else ()


def reduced(op: Operation, kind: type[ops.Reduce], x: Value) -> Value:
    axes = reduced_axes(op)
    y = op.b.apply(kind(axes), x) if axes else x
    return y if op.options.keep_dims else op.b.squeeze(y, *axes)


@plain("SUM", "REDUCE_PROD")
def total(op: Operation) -> Value:
    return reduced(op, ops.ReduceSum if op.type == "SUM" else ReduceProd, op.input(0))


@on_stored("REDUCE_MAX", "REDUCE_MIN")
def extreme(op: Operation) -> Value:
    require_one_scale(op, [0])
    _require_real(op)
    return reduced(op, ops.ReduceMax if op.type == "REDUCE_MAX" else ops.ReduceMin, op.input(0))


@plain("MEAN")
def mean(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    if elements.kind(x.dtype) == "f":
        return reduced(op, ops.ReduceMean, x)
    count = b.extents(dims.product(x.shape[axis] for axis in reduced_axes(op)))
    return b.cast(reduced(op, ops.ReduceSum, b.cast(x, I64)) / count, x.dtype)


@plain("REDUCE_ANY", "REDUCE_ALL")
def any_or_all(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    b.need.kind("b", x.type)
    if op.type == "REDUCE_ANY":
        return reduced(op, ops.ReduceMax, b.cast(x, I32)) > 0
    return b.cast(reduced(op, ops.ReduceMin, b.cast(x, I32)), BOOL)


@on_stored("ARG_MAX", "ARG_MIN")
def position_of_extreme(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    _require_real(op)
    axis = b.need.axis(op.integers(1, 1)[0], x.rank)
    x = b.cast(x, I32) if x.dtype == BOOL else x
    found = b.apply(ArgExtreme(axis, greatest=op.type == "ARG_MAX"), x)
    return b.cast(b.squeeze(found, axis), op.result().dtype)


@on_stored("TOPK_V2")
def top_k(op: Operation) -> list[Value]:
    b, x, (count,) = op.b, op.input(0), op.sizes(1, 1)
    _require_real(op)
    axis = b.need.axis(-1, x.rank)
    places = b.apply(ArgSort(axis, count, descending=True), x)
    return [b.apply(GatherElements(axis), x, places), b.cast(places, op.result(1).dtype)]


@plain("CUMSUM")
def cumsum(op: Operation) -> Value:
    b, x = op.b, op.input(0)
    axis = b.need.axis(op.integers(1, 1)[0], x.rank)
    y = flipped(b, x, axis) if op.options.reverse else x
    y = running(b, Cumulative(axis, ops.Add()), y, op.options.exclusive)
    return flipped(b, y, axis) if op.options.reverse else y


def _require_real(op: Operation) -> None:
    """Stored elements are in the order of the numbers that they stand for, under one scale."""
    tensor = op.tensor(0)
    per_channel = tensor.quantisation and tensor.quantisation.is_per_channel
    op.b.need.that(tensor.element != "complex64" and not per_channel, "its input has no order")
