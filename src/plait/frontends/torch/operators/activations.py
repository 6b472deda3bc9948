"""Activations, other than those that PyTorch decomposes well."""

from __future__ import annotations

from plait import ops
from plait.frontends.torch.operators.arithmetic import clamp, unary
from plait.frontends.torch.operators.operands import Scalar, decline_if, scaled, working
from plait.frontends.torch.registry import AtenCall, lowers
from plait.ir import Value
from plait.ops.elementwise import Expm1


@lowers("relu.default")
def relu(c: AtenCall, x: Value) -> Value:
    return c.b.maximum(x, 0)


@lowers("hardtanh.default")
def hardtanh(c: AtenCall, x: Value, low: Scalar = -1, high: Scalar = 1) -> Value:
    return clamp(c, x, low, high)


@lowers("gelu.default")
def gelu(c: AtenCall, x: Value, *, approximate: str = "none") -> Value:
    return unary(ops.Gelu(approximate == "tanh"), c, x)


@lowers("leaky_relu.default")
def leaky_relu(c: AtenCall, x: Value, slope: Scalar = 0.01) -> Value:
    x = working(c, x)
    return c.operand(c.b.where(x > 0, x, scaled(c, x, slope)))


@lowers("elu.default")
def elu(
    c: AtenCall, x: Value, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1
) -> Value:
    b, x = c.b, working(c, x)
    negative = scaled(c, b.apply(Expm1(), scaled(c, x, input_scale)), alpha)
    return c.operand(scaled(c, b.where(x > 0, x, negative), scale))


@lowers("native_dropout.default")
def dropout(c: AtenCall, x: Value, p: float, train: bool | None) -> list[Value | None]:
    decline_if(train is not False, "it is random")
    return [x, None]
