"""The experimental operators that ONNX dropped in opset 10, and that older files still hold."""

from __future__ import annotations

from collections.abc import Sequence

from plait import ops
from plait.frontends.common.formulas import moments
from plait.frontends.onnx.operators import named_activations
from plait.frontends.onnx.operators.layers import along_channels
from plait.frontends.onnx.operators.operands import shaped
from plait.frontends.onnx.operators.shapes import slice_
from plait.frontends.onnx.operators.unschemed import lowers_unschemed
from plait.ir import Value
from plait.ops import Builder


def _activated(b: Builder, name: str, x: Value, alpha: float, beta: float = 0.0) -> Value:
    b.need.kind("f", x.type)
    return named_activations.named(name, iter([alpha]), iter([beta]))(b, x)


@lowers_unschemed("Affine")
def affine(b: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return _activated(b, "Affine", x, alpha, beta)


@lowers_unschemed("ScaledTanh")
def scaled_tanh(b: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return _activated(b, "ScaledTanh", x, alpha, beta)


@lowers_unschemed("ParametricSoftplus")
def parametric_softplus(b: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return _activated(b, "ParametricSoftplus", x, alpha, beta)


@lowers_unschemed("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return _activated(b, "ThresholdedRelu", x, alpha)


@lowers_unschemed("Scale")
def scaled(b: Builder, x: Value, *, scale: float = 1.0) -> Value:
    b.need.kind("f", x.type)
    return x * scale


@lowers_unschemed("ImageScaler")
def image_scaler(b: Builder, x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    y = scaled(b, x, scale=scale)
    return y + along_channels(b, b.constant(bias, x.dtype), x) if bias else y


@lowers_unschemed("Crop")
def crop(b: Builder, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    x = shaped(b, "the input", x, None, None, None, None)
    is_valid = len(border) == 4 and len(scale) in (0, 2) and min(*border, *scale) >= 0
    b.need.that(is_valid, f"cannot crop by the border {list(border)} to {list(scale)}")
    left, top, right, bottom = border
    for axis, before, after in (2, top, bottom), (3, left, right):
        b.need.at_most(before + after, x.shape[axis], "cannot crop {} from an axis of size {}")
        count = scale[axis - 2] if scale else x.shape[axis] - before - after
        b.need.at_most(before + count, x.shape[axis], "the crop ends at {}, in an axis of size {}")
        x = b.apply(ops.Slice(axis, before, count), x)
    return x


@lowers_unschemed("DynamicSlice")
def dynamic_slice(
    b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None
) -> Value:
    return slice_(b, x, starts, ends, axes)


@lowers_unschemed("MeanVarianceNormalization")
def mean_variance_normalization(
    b: Builder, x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """As in ONNX Runtime, the batch is among the axes."""
    b.need.kind("f", x.type)
    b.need.that(x.rank >= 2, f"expected an input with a channel axis, found {x.type}")
    mean, variance = moments(b, x, tuple(i for i in range(x.rank) if across_channels or i != 1))
    return (x - mean) / b.sqrt(variance) if normalize_variance else x - mean


@lowers_unschemed("MemcpyFromHost")
@lowers_unschemed("MemcpyToHost")
def memcpy(b: Builder, x: Value) -> Value:
    return x
