"""ONNX Runtime's operators on NHWC images, from its int8 layout and from diffusion models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait import ops
from plait.frontends.common.movement import to_nchw, to_nhwc
from plait.frontends.onnx.operators.channel_norms import group_normalization_by_channel
from plait.frontends.onnx.operators.layers import along_channels
from plait.frontends.onnx.operators.microsoft_layers import fused_conv
from plait.frontends.onnx.operators.operands import shaped
from plait.frontends.onnx.operators.pools import max_pool
from plait.frontends.onnx.operators.quantisation import qlinear_conv
from plait.frontends.onnx.operators.registry import passes_on
from plait.frontends.onnx.operators.unschemed import lowers_microsoft
from plait.frontends.onnx.operators.windows import conv, window_of
from plait.ir import Value
from plait.ops import Builder


def from_nhwc(b: Builder, x: Value) -> Value:
    b.need.that(x.rank > 2, f"expected an input with spatial axes, found {x.type}")
    return to_nchw(b, x)


@lowers_microsoft("QLinearConv")
@passes_on(conv)
def quantised_conv(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    filters: Value,
    filter_scale: Value,
    filter_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    x = from_nhwc(b, x) if channels_last else x
    operands = x, x_scale, x_zero, filters, filter_scale, filter_zero, scale, zero
    y = qlinear_conv(b, *operands, bias, **attributes)
    return to_nhwc(b, y) if channels_last else y


@lowers_microsoft("NhwcMaxPool")
@passes_on(window_of)
def nhwc_max_pool(
    b: Builder, x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **attributes: Any
) -> Value:
    attributes.update(kernel_shape=kernel_shape, ceil_mode=ceil_mode)
    return to_nhwc(b, max_pool(b, from_nhwc(b, x), output_count=1, **attributes)[0])


@lowers_microsoft("NhwcConv")
@passes_on(conv)
def nhwc_conv(
    b: Builder, x: Value, filters: Value, bias: Value | None = None, **attributes: Any
) -> Value:
    """The filters have their channels last too, as ONNX Runtime's optimiser writes them."""
    return to_nhwc(b, conv(b, from_nhwc(b, x), from_nhwc(b, filters), bias, **attributes))


@lowers_microsoft("NhwcFusedConv")
@passes_on(fused_conv)
def nhwc_fused_conv(
    b: Builder,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    **attributes: Any,
) -> Value:
    residual = residual and from_nhwc(b, residual)
    return to_nhwc(b, fused_conv(b, from_nhwc(b, x), filters, bias, residual, **attributes))


@lowers_microsoft("GroupNorm")
def group_norm(
    b: Builder,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    b.need.that(activation in (0, 1), f"expected an activation of 0 or 1, found {activation}")
    x = from_nhwc(b, x) if channels_last else x
    # Beside an input of float16, these stay float32.
    scale, shift = b.cast(scale, x.dtype), b.cast(shift, x.dtype)
    y = group_normalization_by_channel(b, x, scale, shift, num_groups=groups, epsilon=epsilon)
    y = y * b.apply(ops.Sigmoid(), y) if activation else y
    return to_nhwc(b, y) if channels_last else y


@lowers_microsoft("SkipGroupNorm")
@passes_on(group_norm)
def skip_group_norm(
    b: Builder,
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> tuple[Value, Value]:
    x = shaped(b, "the input", x, None, None, None, None)
    x = to_nchw(b, x) if channels_last else x
    if skip.rank == 2:
        skip = b.unsqueeze(skip, 2, 3)
    else:
        skip = shaped(b, "the skip", skip, None, None, None, None)
        skip = to_nchw(b, skip) if channels_last else skip
    x = x + along_channels(b, bias, x) if bias else x
    total = shaped(b, "the sum with the skip", x + skip, *x.shape)
    y = group_norm(b, total, scale, shift, channels_last=0, **attributes)
    return (to_nhwc(b, y), to_nhwc(b, total)) if channels_last else (y, total)
