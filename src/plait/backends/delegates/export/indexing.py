"""Forms of the ops that read positions from data.

Runtimes differ in what they do with an index that is out of range, so none is ever given one. It
is clamped, and reported through a guard.
"""

from __future__ import annotations

from plait import ops
from plait.backends.delegates.export.arithmetic import select
from plait.backends.delegates.export.movement import counting, cut
from plait.backends.delegates.export.writer import Guard, NoForm, OnnxTensor, Writer, form
from plait.ir import I64, Dim, Value, dims, elements
from plait.ops.indexing import GatherElements, Scatter, ScatterElements, ScatterND
from plait.ops.resize import Resample


def _clamped(w: Writer, indices: Value | OnnxTensor, low: Dim, high: Dim) -> OnnxTensor:
    return w.op("Min", w.op("Max", w.cast(indices, I64), w.size(low)), w.size(high))


def _guarded(w: Writer, indices: Value | OnnxTensor, count: Dim, size: Dim) -> OnnxTensor:
    """The indices as int64, in range and counted from the start of the axis."""
    if isinstance(indices, Value) and indices.data is not None and isinstance(size, int):
        data = indices.data.astype(I64, copy=False)
        if ((-size <= data) & (data < size)).all():
            return w.constant(data % max(size, 1))
    clamped = _clamped(w, indices, -size, size - 1)
    excess = w.reshape(w.op("Sub", w.cast(indices, I64), clamped), (-1,))
    excess = w.op("Concat", excess, w.sizes([0]), axis=0)
    extremes = [w.op(op_type, excess, keepdims=1) for op_type in ("ReduceMax", "ReduceMin")]
    w.guards.append((Guard(w.node.sources, size, count), w.op("Concat", *extremes, axis=0)))
    return w.where(w.test("Less", clamped, 0), w.op("Add", clamped, w.size(size)), clamped)


def _columns(w: Writer, indices: Value, sizes: tuple[Dim, ...]) -> list[OnnxTensor]:
    """Each coordinate of rows of indices, guarded against its own axis."""
    count, last = dims.product(indices.shape[:-1]), indices.rank - 1
    if indices.shape[last] == 1:
        return [_guarded(w, indices, count, sizes[0])]
    (depth,) = dims.known([indices.shape[last]])
    return [_guarded(w, cut(w, indices, last, i, 1), count, sizes[i]) for i in range(depth)]


@form(ops.Gather)
def gather(w: Writer, op: ops.Gather, x: Value, indices: Value) -> OnnxTensor:
    places = _guarded(w, indices, indices.type.size, x.shape[op.axis])
    return w.op("Gather", x, places, axis=op.axis)


def _rows(w: Writer, x: Value, indices: Value, batch_axes: int) -> tuple[OnnxTensor, OnnxTensor]:
    """x as a matrix, and the number of the row that each row of indices addresses."""
    columns = _columns(w, indices, x.shape[batch_axes:])
    addressed = batch_axes + len(columns)
    batch = (*x.shape[:batch_axes], *[1] * (indices.rank - batch_axes))
    row = w.reshape(counting(w, dims.product(batch)), batch) if batch_axes else columns.pop(0)
    for column, size in zip(columns, x.shape[addressed - len(columns) :], strict=False):
        row = w.op("Add", w.op("Mul", row, w.size(size)), column)
    matrix = w.reshape(x, map(dims.product, (x.shape[:addressed], x.shape[addressed:])))
    return matrix, row


@form(ops.GatherND)
def gather_nd(w: Writer, op: ops.GatherND, x: Value, indices: Value) -> OnnxTensor:
    return w.reshape(w.op("Gather", *_rows(w, x, indices, op.batch_axes)), w.node.output.shape)


@form(GatherElements)
def gather_elements(w: Writer, op: GatherElements, x: Value, indices: Value) -> OnnxTensor:
    data = w.tensor(x)
    for axis, size in enumerate(indices.shape):
        if axis != op.axis and size != x.shape[axis]:
            data = cut(w, data, axis, 0, size)
    places = _guarded(w, indices, indices.type.size, x.shape[op.axis])
    return w.op("GatherElements", data, places, axis=op.axis)


def _reduction(op: Scatter, x: Value) -> str:
    if isinstance(op.combine, ops.Min | ops.Max) and elements.kind(x.dtype) == "f":
        raise NoForm("ONNX does not say that a scatter's minimum or maximum keeps NaN")
    return op.combine.name.lower() if op.combine else "none"


@form(ScatterElements)
def scatter_elements(
    w: Writer, op: ScatterElements, x: Value, indices: Value, updates: Value
) -> OnnxTensor:
    places = _guarded(w, indices, indices.type.size, x.shape[op.axis])
    return w.op("ScatterElements", x, places, updates, axis=op.axis, reduction=_reduction(op, x))


@form(ScatterND)
def scatter_nd(w: Writer, op: ScatterND, x: Value, indices: Value, updates: Value) -> OnnxTensor:
    """`ScatterND` gives its rows to several threads, which race if an index is repeated."""
    matrix, row = _rows(w, x, indices, 0)
    count = dims.product(indices.shape[:-1])
    shape = count, dims.product(updates.shape[indices.rank - 1 :])
    places = w.op("Expand", w.reshape(row, (count, 1)), w.sizes(shape))
    rows = w.reshape(updates, shape)
    result = w.op("ScatterElements", matrix, places, rows, reduction=_reduction(op, x))
    return w.reshape(result, x.shape)


@form(Resample)
def resample(w: Writer, op: Resample, x: Value, *tables: Value) -> OnnxTensor:
    indices, weights = tables[: len(op.axes)], tables[len(op.axes) :]
    y = w.tensor(x)
    for i, axis in enumerate(op.axes):
        places = _clamped(w, indices[i], 0, x.shape[axis] - 1)
        if not weights:
            y = w.op("Gather", y, w.reshape(places, indices[i].shape[:1]), axis=axis)
            continue
        weight = w.reshape(weights[i], (*weights[i].shape, *[1] * (x.rank - axis - 1)))
        terms = w.op("Mul", w.op("Gather", y, places, axis=axis), weight)
        terms = select(w, w.test("Equal", weight, 0), w.constant(0, x.dtype), terms)
        y = w.op("ReduceSum", terms, w.sizes([axis + 1]), keepdims=0)
    return y
