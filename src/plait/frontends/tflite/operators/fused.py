"""The bias and the activation that many operators apply to their result."""

from __future__ import annotations

import math

from plait import ops
from plait.frontends.tflite.operation import Operation
from plait.ir import Value, elements
from plait.ops import Builder
from plait.support.errors import UnsupportedError

TANH = 4
_RANGES = {0: (-math.inf, math.inf), 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}


def activation_range(op: Operation) -> tuple[float, float]:
    """The real numbers to which the fused activation cuts a result."""
    code = op.options.fused_activation_function
    if code not in _RANGES:
        name = {TANH: "TANH", 5: "SIGN_BIT"}.get(code, code)
        raise UnsupportedError(f"the fused activation {name} is not supported here")
    return _RANGES[code]


def clamped(b: Builder, x: Value, low: float, high: float) -> Value:
    if elements.kind(x.dtype) == "u" and low < 0:
        low = -math.inf
    x = x if low == -math.inf else b.maximum(x, low)
    return x if high == math.inf else b.minimum(x, high)


def activated(op: Operation, x: Value) -> Value:
    return clamped(op.b, x, *activation_range(op))


def squashed(op: Operation, b: Builder, x: Value) -> Value:
    """The activation of a recurrent operator: only those apply TANH."""
    if op.options.fused_activation_function == TANH:
        return b.apply(ops.Tanh(), x)
    return clamped(b, x, *activation_range(op))


def along(b: Builder, vector: Value, x: Value, axis: int) -> Value:
    """One element for each position on an axis of `x`, shaped to broadcast against it."""
    axis = b.need.axis(axis, x.rank)
    b.need.equal(x.shape[axis], vector.type.size, "expected one value for each of {}, found {}")
    return b.reshape(vector, (x.shape[axis], *[1] * (x.rank - axis - 1)))


def biased(b: Builder, x: Value, bias: Value | None, axis: int = -1) -> Value:
    return x if bias is None else x + along(b, bias, x, axis)
