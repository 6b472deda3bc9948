"""The activations that recurrent and fused operators name in an attribute."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

from plait import ops
from plait.errors import UnsupportedError
from plait.ir import Value
from plait.ops import Builder

Activation: TypeAlias = Callable[[Builder, Value], Value]


def _negative(b: Builder, x: Value) -> Value:
    return b.elementwise(ops.Less(), x, 0)


def _affine(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.add(b.mul(x, alpha), beta)


def _clip(b: Builder, x: Value, low: float, high: float) -> Value:
    return b.minimum(b.maximum(x, low), high)


def _hard_sigmoid(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return _clip(b, _affine(b, x, alpha, beta), 0, 1)


def _elu(b: Builder, x: Value, alpha: float) -> Value:
    return b.where(_negative(b, x), b.mul(b.sub(b.exp(x), 1), alpha), x)


def _softplus(b: Builder, x: Value) -> Value:
    tail = b.exp(b.apply(ops.Neg(), b.apply(ops.Abs(), x)))
    return b.add(b.maximum(x, 0), b.apply(ops.Log(), b.add(tail, 1)))


def _thresholded_relu(b: Builder, x: Value, alpha: float) -> Value:
    return b.where(b.elementwise(ops.Less(), alpha, x), x, 0)


def _scaled_tanh(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.mul(b.apply(ops.Tanh(), b.mul(x, beta)), alpha)


# Each function, and the defaults of the parameters that it takes after its input.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (_affine, (1, 0)),
    "clip": (_clip, (float("-inf"), float("inf"))),
    "elu": (_elu, (1,)),
    "hardsigmoid": (_hard_sigmoid, (0.2, 0.5)),
    "hardswish": (lambda b, x: b.mul(x, _hard_sigmoid(b, x, 1 / 6, 0.5)), ()),
    "leakyrelu": (lambda b, x, alpha: b.where(_negative(b, x), b.mul(x, alpha), x), (0.01,)),
    "relu": (lambda b, x: b.maximum(x, 0), ()),
    "scaledtanh": (_scaled_tanh, (1, 1)),
    "selu": (lambda b, x, alpha, gamma: b.mul(_elu(b, x, alpha), gamma), (1.67326324, 1.05070099)),
    "sigmoid": (lambda b, x: b.apply(ops.Sigmoid(), x), ()),
    "softplus": (_softplus, ()),
    "softsign": (lambda b, x: b.div(x, b.add(b.apply(ops.Abs(), x), 1)), ()),
    "tanh": (lambda b, x: b.apply(ops.Tanh(), x), ()),
    "thresholdedrelu": (_thresholded_relu, (1,)),
}


def named(name: str, firsts: Iterator[float], seconds: Iterator[float]) -> Activation:
    """It draws as many parameters as it has: one from `firsts`, and then one from `seconds`."""
    if name.lower() not in _ACTIVATIONS:
        # Not `NoLowering`: `onnx.reference` would run its default in place of this one.
        raise UnsupportedError(f"unknown activation {name!r}")
    function, defaults = _ACTIVATIONS[name.lower()]
    parameters = [next(*pair) for pair in zip((firsts, seconds), defaults, strict=False)]
    return lambda b, x: function(b, x, *parameters)
