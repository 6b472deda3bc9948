"""Element-wise operators and reductions."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from plait import ops
from plait.formats.onnx.files import element_type
from plait.formats.onnx.operators.registry import Ints, axes_of, lowers
from plait.ir import F64, DType, Op, Value
from plait.ops import Builder

_BYTE = np.dtype(np.uint8)


def _direct(op: Op, b: Builder, *inputs: Value) -> Value:
    return b.apply(op, *inputs)


def _swapped(op: Op, b: Builder, x: Value, y: Value) -> Value:
    return b.apply(op, y, x)


def _variadic(op: Op, b: Builder, *inputs: Value) -> Value:
    return reduce(partial(b.apply, op), inputs)


for _op in (
    *(ops.Add(), ops.Sub(), ops.Mul(), ops.Neg(), ops.Abs(), ops.Floor(), ops.Ceil()),
    *(ops.Sqrt(), ops.Exp(), ops.Log(), ops.Sin(), ops.Cos(), ops.Tanh(), ops.Erf(), ops.Sigmoid()),
    *(ops.Not(), ops.And(), ops.Or(), ops.Equal(), ops.Less(), ops.IsNaN(), ops.Where()),
):
    lowers(_op.name)(partial(_direct, _op))
lowers("LessOrEqual")(partial(_direct, ops.LessEqual()))
lowers("Greater")(partial(_swapped, ops.Less()))
lowers("GreaterOrEqual")(partial(_swapped, ops.LessEqual()))
lowers("Min")(partial(_variadic, ops.Min()))
lowers("Max")(partial(_variadic, ops.Max()))
lowers("Sum")(partial(_variadic, ops.Add()))


@lowers("Xor")
def xor(b: Builder, x: Value, y: Value) -> Value:
    b.need.kind("b", x.type, y.type)
    return b.apply(ops.Not(), b.apply(ops.Equal(), x, y))


@lowers("Div")
def divide(b: Builder, x: Value, y: Value) -> Value:
    if isinstance(y.op, ops.Extents):
        # The algebra cancels n * m / m to n, which holds only if m is not zero.
        for size in y.op.elements:
            b.need.at_most(1, size * size, "a size is divided by zero")
    return b.div(x, y)


@lowers("Pow")
def power(b: Builder, x: Value, exponent: Value) -> Value:
    b.need.kind("iuf", x.type)
    if x.dtype.kind == "f" and _is_exact_in(exponent, x.dtype):
        return b.apply(ops.Pow(), x, b.cast(exponent, x.dtype))
    return b.cast(b.apply(ops.Pow(), b.cast(x, F64), b.cast(exponent, F64)), x.dtype)


def _is_exact_in(value: Value, dtype: DType) -> bool:
    """Rounding an exponent could change its parity, and so the sign of a power."""
    if value.data is None or value.dtype == dtype:
        return np.can_cast(value.dtype, dtype)
    with np.errstate(over="ignore"):
        return bool((value.data.astype(dtype) == value.data.astype(F64)).all())


@lowers("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    b.need.kind("f", x.type)
    return b.div(1, x)


# `saturate` and `round_mode` concern only the 8-bit floats, which `element_type` refuses.
@lowers("Cast")
def cast(b: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return b.cast(x, element_type(to))


@lowers("CastLike")
def cast_like(
    b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return b.cast(x, like.dtype)


@lowers("Relu")
def relu(b: Builder, x: Value) -> Value:
    return b.maximum(x, 0)


@lowers("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    b.need.kind("f", x.type)
    return b.where(b.elementwise(ops.Less(), x, 0), b.mul(x, alpha), x)


@lowers("Clip")
def float_clip(
    b: Builder, x: Value, *, min: float | None = None, max: float | None = None
) -> Value:
    b.need.kind("f", x.type)
    return clip(b, x, min, max)


@lowers("Clip", since=11)
def clip(
    b: Builder, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    x = x if min is None else b.maximum(x, min)
    return x if max is None else b.minimum(x, max)


@lowers("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    b.need.kind("f", x.type)
    return clip(b, b.add(b.mul(x, alpha), beta), 0, 1)


@lowers("HardSwish")
def hard_swish(b: Builder, x: Value) -> Value:
    return b.mul(x, hard_sigmoid(b, x, alpha=1 / 6))


@lowers("Gelu")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    b.need.that(approximate in ("none", "tanh"), f"{approximate!r} is not an approximation")
    return b.apply(ops.Gelu(tanh=approximate == "tanh"), x)


def _reduction(
    kind: type[ops.Reduce],
    b: Builder,
    x: Value,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    chosen = tuple(sorted(axes_of(b, axes or (), x.rank)))
    if not chosen and noop_with_empty_axes:
        return x
    chosen = chosen or tuple(range(x.rank))
    # ONNX also defines the extremes of booleans and the mean of integers.
    averaged = kind is ops.ReduceMean and x.dtype.kind != "f"
    work = b.cast(x, F64 if averaged else _BYTE if x.dtype.kind == "b" else x.dtype)
    y = b.cast(b.apply(kind(chosen), work), x.dtype)
    return y if keepdims else b.reshape(y, (n for i, n in enumerate(y.shape) if i not in chosen))


for _kind in (ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin):
    lowers(_kind.__name__)(partial(_reduction, _kind))
