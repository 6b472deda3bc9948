"""The activations that recurrent and fused operators name in an attribute."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

from plait import ops
from plait.frontends.common.formulas import leaky
from plait.frontends.onnx.operators.activations import (
    SELU_DEFAULTS,
    elu,
    hard_sigmoid,
    hard_swish,
    relu,
    selu,
    softplus,
)
from plait.frontends.onnx.operators.arithmetic import clip
from plait.ir import Value
from plait.ops import Builder
from plait.support.errors import UnsupportedError

Activation: TypeAlias = Callable[[Builder, Value], Value]


def _affine(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return x * alpha + beta


def _thresholded_relu(b: Builder, x: Value, alpha: float) -> Value:
    return b.where(alpha < x, x, 0)


def _scaled_tanh(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.apply(ops.Tanh(), x * beta) * alpha


def _parametric_softplus(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return softplus(b, x * beta) * alpha


# Each function, and the defaults of the parameters that it takes after its input.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (_affine, (1, 0)),
    "clip": (clip, (float("-inf"), float("inf"))),
    "elu": (lambda b, x, alpha: elu(b, x, alpha=alpha), (1,)),
    "hardsigmoid": (lambda b, x, a, c: hard_sigmoid(b, x, alpha=a, beta=c), (0.2, 0.5)),
    "hardswish": (hard_swish, ()),
    "leakyrelu": (leaky, (0.01,)),
    "parametricsoftplus": (_parametric_softplus, (1, 1)),
    "relu": (relu, ()),
    "scaledtanh": (_scaled_tanh, (1, 1)),
    "selu": (lambda b, x, alpha, gamma: selu(b, x, alpha=alpha, gamma=gamma), SELU_DEFAULTS),
    "sigmoid": (lambda b, x: b.apply(ops.Sigmoid(), x), ()),
    "softplus": (softplus, ()),
    "softsign": (lambda b, x: x / (b.apply(ops.Abs(), x) + 1), ()),
    "tanh": (lambda b, x: b.apply(ops.Tanh(), x), ()),
    "thresholdedrelu": (_thresholded_relu, (1,)),
}


def named(name: str, firsts: Iterator[float], seconds: Iterator[float]) -> Activation:
    """It draws as many parameters as it has: one from `firsts`, and then one from `seconds`."""
    if name.lower() not in _ACTIVATIONS:
        raise UnsupportedError(f"unknown activation {name!r}")
    function, defaults = _ACTIVATIONS[name.lower()]
    parameters = [next(*pair) for pair in zip((firsts, seconds), defaults, strict=False)]
    return lambda b, x: function(b, x, *parameters)
