"""Activation functions.

ONNX's function bodies for the smooth ones either cancel near zero or work in float64, depending
on the opset. These forms need neither.
"""

from __future__ import annotations

from plait import ops
from plait.frontends.common.formulas import exponential_linear, leaky
from plait.frontends.onnx.operators.arithmetic import clip
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import Value
from plait.ops import Builder
from plait.ops.conversion import widened_float
from plait.ops.elementwise import Log1p

SELU_DEFAULTS = 1.6732631921768188, 1.0507010221481323


@lowers("Relu")
def relu(b: Builder, x: Value) -> Value:
    return b.maximum(x, 0)


lowers("PRelu")(leaky)


@lowers("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    b.need.kind("f", x.type)
    return leaky(b, x, alpha)


@lowers("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    b.need.kind("f", x.type)
    return clip(b, x * alpha + beta, 0, 1)


@lowers("HardSwish")
def hard_swish(b: Builder, x: Value) -> Value:
    return x * hard_sigmoid(b, x, alpha=1 / 6)


@lowers("Gelu")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    b.need.that(approximate in ("none", "tanh"), f"{approximate!r} is not an approximation")
    return b.apply(ops.Gelu(tanh=approximate == "tanh"), x)


@lowers("Elu")
def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.cast(exponential_linear(b, widened_float(b, x), alpha), x.dtype)


@lowers("Selu")
def selu(
    b: Builder, x: Value, *, alpha: float = SELU_DEFAULTS[0], gamma: float = SELU_DEFAULTS[1]
) -> Value:
    return b.cast(elu(b, widened_float(b, x), alpha=alpha) * gamma, x.dtype)


@lowers("Celu")
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.cast(exponential_linear(b, widened_float(b, x), alpha, alpha), x.dtype)


@lowers("Softplus")
def softplus(b: Builder, x: Value) -> Value:
    work = widened_float(b, x)
    decay = b.exp(-b.apply(ops.Abs(), work))
    return b.cast(b.maximum(work, 0) + b.apply(Log1p(), decay), x.dtype)


@lowers("Mish")
def mish(b: Builder, x: Value) -> Value:
    work = widened_float(b, x)
    return b.cast(work * b.apply(ops.Tanh(), softplus(b, work)), x.dtype)
