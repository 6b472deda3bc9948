"""Forms of activations. The IR spells some out, but a runtime fuses only those that it can name."""

from __future__ import annotations

import math

from plait import ops
from plait.backends.delegates.export.writer import OnnxTensor, Writer, form
from plait.ir import F32, Op, Value


def _number(value: Value, x: Value) -> float | None:
    """A finite constant that leaves the shape of x as it is, if x is of float32."""
    number = value.scalar if x.dtype == F32 and value.rank <= x.rank else None
    return number if number is not None and math.isfinite(number) else None


def _with_number(w: Writer, y: Value, op_type: type[Op]) -> tuple[Value, float] | None:
    """x and c, if y is op(x, c) and has one reader."""
    if feeder := w.feeder(y, op_type):
        x, constant = feeder[1]
        if (number := _number(constant, x)) is not None:
            return x, number
    return None


@form(ops.Max, fused=True)
def relu(w: Writer, op: Op, x: Value, floor: Value) -> OnnxTensor | None:
    return w.op("Relu", x) if _number(floor, x) == 0 else None


@form(ops.Min, fused=True)
def clip(w: Writer, op: Op, y: Value, ceiling: Value) -> OnnxTensor | None:
    raised, high = _with_number(w, y, ops.Max), _number(ceiling, y)
    if raised is None or high is None or raised[1] > high:
        return None
    x, low = raised
    shifted = _with_number(w, x, ops.Add) if (low, high) == (0, 1) else None
    if shifted and (scaled := _with_number(w, shifted[0], ops.Mul)):
        return w.op("HardSigmoid", scaled[0], alpha=scaled[1], beta=shifted[1])
    return w.op("Clip", x, low, high)


@form(ops.Where, fused=True)
def leaky_relu(w: Writer, op: Op, negative: Value, scaled: Value, x: Value) -> OnnxTensor | None:
    product = w.feeder(scaled, ops.Mul)
    if not product or _with_number(w, negative, ops.Less) != (x, 0):
        return None
    same, slope = product[1]
    if same is not x or scaled.type != x.type:
        return None
    alpha = _number(slope, x)
    return w.op("PRelu", x, slope) if alpha is None else w.op("LeakyRelu", x, alpha=alpha)


@form(ops.Sigmoid)
def sigmoid(w: Writer, op: Op, x: Value) -> OnnxTensor:
    return w.op("Sigmoid", x)


@form(ops.Gelu)
def gelu(w: Writer, op: ops.Gelu, x: Value) -> OnnxTensor | None:
    return w.op("Gelu", x, approximate="tanh" if op.tanh else "none") if x.dtype == F32 else None
