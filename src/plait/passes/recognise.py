"""Rules that find composites in the forms that exporters spell them out in.

They fire on float32 alone. In a narrower type the roundings between the steps are part of what
the model computes, and a cast between two steps matches no pattern.
"""

from __future__ import annotations

import math

from plait import ops
from plait.ir import F32, Value
from plait.ir.source import merge
from plait.ops import Builder
from plait.passes.patterns import Pattern, op, scalar, var
from plait.passes.rewrite import rule

x = var("x")


def _halved_product(step: Pattern) -> Pattern:
    """x * (1 + step) / 2, however it is bracketed."""
    gate = step + 1
    return (x * gate) * 0.5 | (x * gate) / 2 | (x * 0.5) * gate | x * (gate * 0.5 | gate / 2)


@rule(_halved_product(op(ops.Erf, x / math.sqrt(2) | x * math.sqrt(0.5))), exclusive=True)
def gelu(b: Builder, x: Value) -> Value | None:
    return b.apply(ops.Gelu(), x) if x.dtype == F32 else None


_cubic = x + (op(ops.Pow, x, 3) | x * x * x) * 0.044715 | x + x * 0.044715 * x * x
_root = math.sqrt(2 / math.pi)
_tanh_argument = _cubic * _root | x * _root * (x * 0.044715 * x + 1)


@rule(_halved_product(op(ops.Tanh, _tanh_argument)), exclusive=True)
def tanh_gelu(b: Builder, x: Value) -> Value | None:
    return b.apply(ops.Gelu(tanh=True), x) if x.dtype == F32 else None


def _deviation(of: Pattern) -> Pattern:
    return op(ops.Sqrt, op(ops.ReduceMean, of * of, name="mean") + scalar("epsilon"))


def _normalised(of: Pattern) -> Pattern:
    return of / _deviation(of) | of * (1 / _deviation(of))


_mean = op(ops.ReduceMean, x, name="mean")


def _norm(
    b: Builder, x: Value, mean: ops.ReduceMean, epsilon: Value, centred: bool
) -> Value | None:
    if x.dtype != F32 or epsilon.scalar is None:
        return None
    return b.apply(ops.LayerNorm(mean.axes, epsilon.scalar, centred), x)


@rule(_normalised(x - _mean), exclusive=True)
def layer_norm(b: Builder, x: Value, mean: ops.ReduceMean, epsilon: Value) -> Value | None:
    return _norm(b, x, mean, epsilon, centred=True)


@rule(_normalised(x), exclusive=True)
def rms_norm(b: Builder, x: Value, mean: ops.ReduceMean, epsilon: Value) -> Value | None:
    return _norm(b, x, mean, epsilon, centred=False)


_gain = (1 / _deviation(x - _mean)) * var("scale")


@rule(x * _gain + (var("shift") - _mean * _gain), exclusive=True)
def distributed_layer_norm(
    b: Builder, x: Value, mean: ops.ReduceMean, epsilon: Value, scale: Value, shift: Value
) -> Value | None:
    """TensorFlow multiplies the scale into both terms before it subtracts the mean."""
    normalised = _norm(b, x, mean, epsilon, centred=True)
    return normalised and b.add(b.mul(normalised, scale), shift)


_product = op(ops.MatMul, var("q"), var("keys")).named("product")
_scaled = _product * scalar("factor") | _product / scalar("divisor") | _product
_selected = (
    op(ops.Where, var("keep"), _scaled, scalar("fill"))
    | op(ops.Where, var("drop"), scalar("fill"), _scaled)
    | _scaled
)
_weights = op(ops.Softmax, _selected + var("bias") | _selected, name="softmax").named("weights")
_cleaned = op(ops.Where, op(ops.IsNaN, _weights).named("is_nan"), 0, _weights)


@rule(op(ops.MatMul, _cleaned | _weights, var("v")), exclusive=True)
def attention(
    b: Builder,
    q: Value,
    keys: Value,
    v: Value,
    product: Value,
    factor: Value | None,
    divisor: Value | None,
    keep: Value | None,
    drop: Value | None,
    fill: Value | None,
    bias: Value | None,
    softmax: ops.Softmax,
    weights: Value,
    is_nan: Value | None,
) -> Value | None:
    if q.dtype != F32 or softmax.axis != weights.rank - 1 or weights.rank != product.rank:
        return None
    q, q_scale = _unscaled(b, q)
    keys, key_scale = _unscaled(b, keys)
    scale = q_scale * key_scale * _ratio(factor, divisor)
    if not _is_tame(scale):
        return None
    masks = [mask for mask in (keep, drop and b.apply(ops.Not(), drop), bias) if mask]
    filler = -math.inf if fill is None or fill.scalar is None else fill.scalar
    fused = ops.Attention(scale, filler, zero_nan=is_nan is not None)
    return b.apply(fused, q, b.transpose_matrices(keys), v, *masks)


def _ratio(factor: Value | None, divisor: Value | None) -> float:
    if divisor:
        return 1 / divisor.scalar if divisor.scalar else math.inf
    return factor.scalar or 0.0 if factor else 1.0


def _is_tame(scale: float) -> bool:
    """Whether applying `scale` earlier or later cannot decide if ordinary scores overflow."""
    return 2**-20 < abs(scale) < 2**20


def _unscaled(b: Builder, value: Value) -> tuple[Value, float]:
    """Split a constant factor off a value, looking through a transpose."""
    if value.node is None:
        return value, 1.0
    match value.node.op, value.node.inputs:
        case ops.Transpose(order), (inner,):
            bare, scale = _unscaled(b, inner)
            return b.transpose(bare, order), scale
        case ops.Mul(), (bare, factor) if factor.scalar is not None:
            scale = _ratio(factor, None)
        case ops.Mul(), (factor, bare) if factor.scalar is not None:
            scale = _ratio(factor, None)
        case ops.Div(), (bare, divisor) if divisor.scalar is not None:
            scale = _ratio(None, divisor)
        case _:
            return value, 1.0
    if bare.type != value.type or not _is_tame(scale):
        return value, 1.0
    b.sources = merge(b.sources, value.node.sources)
    return bare, scale


RULES = (gelu, tanh_gelu, layer_norm, rms_norm, distributed_layer_norm, attention)
