"""The gates that ONNX Runtime fuses in diffusion models and in linear attention."""

from __future__ import annotations

from plait import ops
from plait.frontends.common.movement import pieces
from plait.frontends.onnx.operators.activations import softplus
from plait.frontends.onnx.operators.layers import rms_normalization
from plait.frontends.onnx.operators.microsoft_layers import biased, gelu
from plait.frontends.onnx.operators.operands import one_of, quotient, shaped, sole
from plait.frontends.onnx.operators.unschemed import lowers_microsoft
from plait.ir import F32, Value
from plait.ops import Builder


@lowers_microsoft("BiasSplitGelu")
def bias_split_gelu(b: Builder, x: Value, bias: Value) -> Value:
    x = biased(b, x, bias)
    values, gates = pieces(b, x, [quotient(b, x.shape[-1], 2, "halves")] * 2)
    return values * gelu(b, gates)


@lowers_microsoft("GatedAdd")
def gated_add(b: Builder, x: Value, y: Value, gate: Value) -> Value:
    return x + shaped(b, "Y", y, *x.shape) * shaped(b, "the gate", gate, *x.shape[:-1], 1)


@lowers_microsoft("ScaledSiLU")
def scaled_silu(b: Builder, x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    b.need.kind("f", x.type)
    x = x * (b.cast(sole(b, scale, "the scale"), x.dtype) if scale else alpha)
    return x * b.apply(ops.Sigmoid(), x)


@lowers_microsoft("GatedRMSNorm")
def gated_rms_norm(
    b: Builder,
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Value:
    one_of(b, "activation", activation, ("silu", "swish", "sigmoid"))
    (size,), width = shaped(b, "the scale", scale, None).shape, x.shape[b.need.axis(-1, x.rank)]
    by_head = b.reshape(x, (*x.shape[:-1], quotient(b, width, size, "features of a head"), size))
    y = b.reshape(rms_normalization(b, by_head, scale, epsilon=epsilon), x.shape)
    gate = shaped(b, "the gate", gate, *x.shape)
    opening = b.apply(ops.Sigmoid(), gate)
    return y * (opening if activation == "sigmoid" else gate * opening)


@lowers_microsoft("LinearAttentionGate")
def linear_attention_gate(
    b: Builder, decay: Value, bias: Value, scale: Value, rate: Value | None = None
) -> list[Value]:
    steps = softplus(b, biased(b, b.cast(decay, F32), bias))
    y = b.cast(steps * shaped(b, "decay_scale", scale, *bias.shape), decay.dtype)
    return [y, b.apply(ops.Sigmoid(), rate)] if rate else [y]
