"""The operators that ONNX Runtime's quantiser writes beside ONNX's own.

Most are a float operator between dequantising and quantising, and the passes fuse them as such.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.frontends.common.movement import to_nhwc
from plait.frontends.onnx.operators import layers, recurrent
from plait.frontends.onnx.operators.activations import leaky_relu
from plait.frontends.onnx.operators.microsoft_attention import self_attention
from plait.frontends.onnx.operators.microsoft_layers import embedded
from plait.frontends.onnx.operators.microsoft_nhwc import from_nhwc
from plait.frontends.onnx.operators.operands import layer, shaped
from plait.frontends.onnx.operators.pools import global_average_pool, rounded_up, whole_window_mean
from plait.frontends.onnx.operators.quantisation import (
    dequantize_linear,
    matmul_integer,
    quantize_linear,
    requantised,
)
from plait.frontends.onnx.operators.registry import lowers, passes_on
from plait.frontends.onnx.operators.unschemed import lowers_microsoft
from plait.frontends.onnx.operators.windows import window_of
from plait.ir import F32, Value
from plait.ops import Builder


def _real(b: Builder, x: Value, scale: Value, zero: Value | None) -> Value:
    b.need.equal(1, scale.type.size, "expected {} scale, found {}")
    return dequantize_linear(b, x, scale, zero)


def _like(b: Builder, x: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    """y, quantised to the type of x unless the zero point has another."""
    b.need.equal(1, scale.type.size, "expected {} scale, found {}")
    return quantize_linear(b, y, scale, zero or b.constant(0, x.dtype))


@lowers_microsoft("QuantizeLinear")
def quantize(
    b: Builder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1
) -> Value:
    return quantize_linear(b, x, scale, zero, axis=axis)


@lowers_microsoft("DequantizeLinear")
def dequantize(
    b: Builder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1
) -> Value:
    return dequantize_linear(b, x, scale, zero, axis=axis)


def _binary(op: ops.Elementwise) -> None:
    @lowers_microsoft(f"QLinear{op.name}")
    def lower(
        b: Builder,
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        y: Value,
        y_scale: Value,
        y_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        result = b.apply(op, _real(b, x, x_scale, x_zero), _real(b, y, y_scale, y_zero))
        return _like(b, x, result, scale, zero)


_binary(ops.Add())
_binary(ops.Mul())


@lowers_microsoft("QLinearWhere")
def where(
    b: Builder,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    chosen = b.where(condition, _real(b, x, x_scale, x_zero), _real(b, y, y_scale, y_zero))
    return _like(b, x, chosen, scale, zero)


@lowers_microsoft("QLinearSigmoid")
def sigmoid(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    return _like(b, x, b.apply(ops.Sigmoid(), _real(b, x, x_scale, x_zero)), scale, zero)


@lowers_microsoft("QLinearLeakyRelu")
def leaky(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _like(b, x, leaky_relu(b, _real(b, x, x_scale, x_zero), alpha=alpha), scale, zero)


@lowers_microsoft("QLinearSoftmax")
def softmax(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    normalise = layers.flat_softmax if opset < 13 else layers.softmax
    return _like(b, x, normalise(b, _real(b, x, x_scale, x_zero), axis=axis), scale, zero)


@lowers("com.microsoft.QLinearConcat")
def concat(b: Builder, *inputs: Value, axis: int | None = None) -> Value:
    complaint = "expected an axis, a scale and a zero point, and then three inputs for each part"
    b.need.that(isinstance(axis, int) and len(inputs) > 2 == len(inputs) % 3, complaint)
    assert axis is not None
    scale, zero, *rest = inputs
    parts = [_real(b, *rest[i : i + 3]) for i in range(0, len(rest), 3)]
    joined = b.apply(ops.Concat(b.need.axis(axis, rest[0].rank)), *parts)
    return _like(b, rest[0], joined, scale, zero)


@lowers_microsoft("QLinearGlobalAveragePool")
def global_pool(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    channels_last: int = 0,
) -> Value:
    x = from_nhwc(b, x) if channels_last else x
    y = _like(b, x, global_average_pool(b, _real(b, x, x_scale, x_zero)), scale, zero)
    return to_nhwc(b, y) if channels_last else y


@lowers_microsoft("QLinearAveragePool")
def pool(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Value:
    """Unlike in AveragePool, `count_include_pad` also counts what `ceil_mode` adds."""
    x = from_nhwc(b, x) if channels_last else x
    window = window_of(b, x, kernel_shape, strides=strides, pads=pads, auto_pad=auto_pad)
    window = rounded_up(window) if ceil_mode else window
    real = _real(b, x, x_scale, x_zero)
    if count_include_pad:
        mean = whole_window_mean(b, real, window)
    else:
        mean = b.apply(ops.AveragePool(window), real)
    y = _like(b, x, mean, scale, zero)
    return to_nhwc(b, y) if channels_last else y


@lowers_microsoft("QGemm")
def gemm(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    b.need.that(x.rank == y.rank == 2, f"expected matrices, found {x.type} and {y.type}")
    x, y = (b.transpose_matrices(m) if swap else m for m, swap in ((x, transA), (y, transB)))
    total, x_scale = matmul_integer(b, x, y, x_zero, y_zero), x_scale * alpha
    total = total + bias if bias else total
    if not scale:
        return b.cast(total, F32) * (x_scale * y_scale)
    return requantised(b, total, x_scale, y_scale, scale, zero or b.constant(0, x.dtype))


@lowers_microsoft("MatMulIntegerToFloat")
def matmul_to_float(
    b: Builder,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = b.cast(matmul_integer(b, x, y, x_zero, y_zero), F32)
    result = total * (b.cast(x_scale, F32) * b.cast(y_scale, F32))
    return b.cast(result + b.cast(bias, F32) if bias else result, x_scale.dtype)


@lowers_microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(
    b: Builder,
    x: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    b.need.kind("f", x.type)
    axes = tuple(range(x.rank))
    low = b.minimum(b.reshape(b.apply(ops.ReduceMin(axes), x), ()), 0)
    high = b.maximum(b.reshape(b.apply(ops.ReduceMax(axes), x), ()), 0)
    scale = b.where(b.apply(ops.Equal(), low, high), 1, (high - low) / 255)
    zero = quantize_linear(b, 0 - low, scale, b.constant(0, np.uint8))
    return matmul_to_float(
        b, quantize_linear(b, x, scale, zero), y, scale, y_scale, zero, y_zero, bias
    )


@lowers_microsoft("DynamicQuantizeLSTM")
@passes_on(recurrent.lstm)
def dynamic_lstm(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attributes: Any,
) -> list[Value]:
    """Each step quantises the whole batch's state with one scale, as ONNX Runtime does on one
    thread. With uneven `sequence_lens`, finished rows count towards that scale.
    """

    def product(scales: Value, zeros: Value) -> recurrent.Product:
        b.need.that(scales.rank in (1, 2), f"expected scales by direction, found {scales.type}")
        b.need.equal(w.shape[0], scales.shape[0], "expected scales for {} directions, found {}")
        zeros = shaped(b, "the zero points", zeros, *scales.shape)
        return lambda inner, x, weights, i: dynamic_matmul(
            inner, x, weights, layer(b, scales, i), layer(b, zeros, i)
        )

    # Its weights are stored transposed.
    w, r = (b.transpose_matrices(shaped(b, "weights", m, None, None, None)) for m in (w, r))
    products = product(w_scale, w_zero), product(r_scale, r_zero)
    initial = initial_h, initial_c
    return recurrent.lstm_by(b, products, x, w, r, bias, lengths, initial, peepholes, **attributes)


@lowers_microsoft("QAttention")
@passes_on(self_attention)
def attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> Sequence[Value]:
    x = shaped(b, "the input", x, None, None, None)
    weights = shaped(b, "weights", weights, None, None)
    projected = matmul_to_float(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(b, projected, mask, past, None, **attributes)


@lowers_microsoft("QEmbedLayerNormalization")
def embed_layer_normalization(
    b: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    word_step: Value,
    position_step: Value,
    segment_step: Value | None,
    scale_step: Value,
    shift_step: Value,
    word_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    scale_zero: Value,
    shift_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    grids = (word_step, word_zero), (position_step, position_zero), (segment_step, segment_zero)

    def real(table: int, rows: Value) -> Value:
        step, zero = grids[table]
        b.need.that(step is not None, "the segment embedding has no scale")
        assert step
        return _real(b, rows, step, zero)

    affine = _real(b, scale, scale_step, scale_zero), _real(b, shift, shift_step, shift_zero)
    tables = words, positions, segments
    return embedded(b, ids, segment_ids, None, mask, tables, *affine, epsilon, real)[:2]
