"""Forms of the ops that combine or order the elements along an axis.

ONNX leaves open what these do with NaN, with no elements and with integers that overflow.
"""

from __future__ import annotations

import math

from plait import ops
from plait.backends.delegates.export.movement import cut, padded
from plait.backends.delegates.export.writer import NoForm, OnnxTensor, Writer, form
from plait.ir import F64, I32, I64, Value, dims, elements
from plait.ops.cumulative import Cumulative
from plait.ops.reduce import ReduceProd
from plait.ops.selection import ArgExtreme, ArgSort, NonZero


def only_nan(w: Writer, x: Value | OnnxTensor) -> OnnxTensor:
    """NaN where x is, and otherwise zero: unlike a maximum, a sum of these cannot lose a NaN."""
    return w.op("Clip", x, 0, 0)


def _reduced(w: Writer, op_type: str, x: Value | OnnxTensor, axes: tuple[int, ...]) -> OnnxTensor:
    return w.op(op_type, x, w.sizes(axes), keepdims=1) if axes else w.tensor(x)


def _running_sum(w: Writer, x: Value | OnnxTensor, axis: int) -> OnnxTensor:
    """Sums of integers wrap around alike in any signed type that is wide enough."""
    carrier = x.dtype if elements.kind(x.dtype) == "f" else I64 if x.dtype.itemsize == 8 else I32
    return w.cast(w.op("CumSum", w.cast(x, carrier), w.size(axis)), x.dtype)


@form(ops.ReduceSum)
def reduce_sum(w: Writer, op: ops.ReduceSum, x: Value) -> OnnxTensor:
    if elements.kind(x.dtype) == "f":
        return _reduced(w, "ReduceSum", x, op.axes)
    # `ReduceSum` may add integers as floats, and saturate.
    total = w.cast(x, I64 if x.dtype.itemsize == 8 else I32)
    for axis in op.axes:
        zeros = 0 if dims.at_most(1, x.shape[axis]) else 1
        before = [zeros * (i == axis) for i in range(x.rank)]
        sums = _running_sum(w, padded(w, total, before, [0] * x.rank, 0), axis)
        total = cut(w, sums, axis, x.shape[axis] + zeros - 1, 1)
    return w.cast(total, x.dtype)


@form(ReduceProd)
def reduce_product(w: Writer, op: ReduceProd, x: Value) -> OnnxTensor:
    if elements.kind(x.dtype) != "f":
        raise NoForm("ONNX does not say that a product of integers wraps around")
    # Partial products in float32 could overflow.
    return w.cast(_reduced(w, "ReduceProd", w.cast(x, F64), op.axes), x.dtype)


@form(ops.ReduceMean)
def reduce_mean(w: Writer, op: ops.ReduceMean, x: Value) -> OnnxTensor:
    count = dims.product(x.shape[axis] for axis in op.axes)
    if dims.at_most(1, count):
        return _reduced(w, "ReduceMean", x, op.axes)
    return w.op("Div", _reduced(w, "ReduceSum", x, op.axes), w.cast(w.size(count), x.dtype))


@form(ops.ReduceMax, ops.ReduceMin)
def reduce_extreme(w: Writer, op: ops.Reduce, x: Value) -> OnnxTensor:
    extreme = _reduced(w, op.name, x, op.axes)
    if elements.kind(x.dtype) != "f":
        return extreme
    return w.op("Add", extreme, _reduced(w, "ReduceSum", only_nan(w, x), op.axes))


@form(Cumulative)
def cumulative(w: Writer, op: Cumulative, x: Value) -> OnnxTensor:
    if not isinstance(op.combine, ops.Add):
        raise NoForm("the exported opset has no running product")
    return _running_sum(w, x, op.axis)


@form(ArgExtreme)
def arg_extreme(w: Writer, op: ArgExtreme, x: Value) -> OnnxTensor:
    def position(op_type: str, of: Value | OnnxTensor) -> OnnxTensor:
        return w.op(op_type, of, dtype=I64, axis=op.axis, select_last_index=int(op.last))

    found = position("ArgMax" if op.greatest else "ArgMin", x)
    if elements.kind(x.dtype) != "f":
        return found
    is_nan = w.cast(w.test("IsNaN", x), I32)
    any_nan = w.test("Equal", _reduced(w, "ReduceMax", is_nan, (op.axis,)), 1)
    return w.where(any_nan, position("ArgMax", is_nan), found)


@form(ArgSort)
def arg_sort(w: Writer, op: ArgSort, x: Value) -> OnnxTensor:
    keys = w.tensor(x)
    if x.dtype == F64:
        raise NoForm("ONNX does not say where NaN sorts")
    if elements.kind(x.dtype) == "f":
        # Float64 has room above the infinity of float32, where NaN goes.
        keys = w.where(w.test("IsNaN", x), math.inf, w.op("Min", w.cast(x, F64), 1e300))
    inputs, largest = (keys, w.sizes([op.count])), int(op.descending)
    return w.results("TopK", inputs, (keys.dtype, I64), axis=op.axis, largest=largest)[1]


@form(NonZero)
def non_zero(w: Writer, op: NonZero, x: Value) -> OnnxTensor:
    return w.reshape(w.op("NonZero", x, dtype=I64), (op.count,))
