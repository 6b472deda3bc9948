"""The activations, products and norms that ONNX Runtime's optimisers fuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from plait import ops
from plait.frontends.common.formulas import inverse_deviation
from plait.frontends.common.movement import zeros
from plait.frontends.onnx.files import element_type
from plait.frontends.onnx.operators.layers import gemm, matmul, rms_normalization
from plait.frontends.onnx.operators.named_activations import named
from plait.frontends.onnx.operators.operands import rows_of, shaped
from plait.frontends.onnx.operators.registry import passes_on
from plait.frontends.onnx.operators.unschemed import lowers_microsoft, lowers_unschemed
from plait.frontends.onnx.operators.windows import conv
from plait.ir import F32, I32, Value
from plait.ops import Builder


def _per_feature(b: Builder, name: str, vector: Value, x: Value) -> Value:
    return shaped(b, name, vector, x.shape[b.need.axis(-1, x.rank)])


def biased(b: Builder, x: Value, bias: Value | None) -> Value:
    return x + _per_feature(b, "the bias", bias, x) if bias else x


@lowers_microsoft("Gelu")
def gelu(b: Builder, x: Value) -> Value:
    return b.apply(ops.Gelu(), x)


@lowers_microsoft("BiasGelu")
def bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return gelu(b, biased(b, x, bias))


@lowers_microsoft("FastGelu")
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return b.apply(ops.Gelu(tanh=True), biased(b, x, bias))


@lowers_microsoft("GemmFastGelu")
def gemm_fast_gelu(b: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(b, matmul(b, x, weights), bias)


@lowers_microsoft("BiasAdd")
def bias_add(b: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return _skipped(b, x, skip, bias)


@lowers_microsoft("QuickGelu")
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    b.need.kind("f", x.type)
    return x * b.apply(ops.Sigmoid(), x * alpha)


@lowers_microsoft("FusedMatMul")
def fused_matmul(
    b: Builder,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(m: Value, batch_first: int, transposed: int) -> Value:
        if batch_first:
            b.need.that(x.rank == y.rank >= 3, f"{x.type} and {y.type} lack matching batch axes")
            m = b.transpose(m, (*range(1, m.rank - 1), 0, m.rank - 1))
        return b.transpose_matrices(m) if transposed and m.rank > 1 else m

    b.need.kind("f", x.type, y.type)
    return matmul(b, arranged(x, transBatchA, transA), arranged(y, transBatchB, transB)) * alpha


@lowers_microsoft("FusedGemm")
@passes_on(gemm)
def fused_gemm(
    b: Builder,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    b.need.kind("f", x.type)
    firsts = (value for value in [activation_alpha] if value is not None)
    seconds = (value for value in [activation_beta, activation_gamma] if value is not None)
    return named(activation, firsts, seconds)(b, gemm(b, x, y, bias, **attributes))


@lowers_microsoft("FusedConv")
@passes_on(conv)
def fused_conv(
    b: Builder,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    y = conv(b, x, filters, bias, **attributes)
    y = y + shaped(b, "Z", residual, *y.shape) if residual else y
    parameters = iter(activation_params)
    return named(activation, parameters, parameters)(b, y) if activation else y


def _normalised(
    b: Builder, x: Value, scale: Value, shift: Value | None, epsilon: float, centred: bool = True
) -> tuple[Value, Value, Value]:
    """The norm over the last axis, the mean that it took away, and the factor that it applied."""
    b.need.kind("f", x.type, scale.type)
    axes = (b.need.axis(-1, x.rank),)
    work = x if x.dtype.itemsize >= 4 else b.cast(x, F32)
    y = b.cast(b.apply(ops.LayerNorm(axes, epsilon, centred), work), x.dtype)
    y = biased(b, y * _per_feature(b, "the scale", scale, x), shift)
    mean = b.apply(ops.ReduceMean(axes), work) if centred else zeros(b, work, *x.shape[:-1], 1)
    inverse = _inverse_rms(b, work - mean, axes, epsilon)
    return y, b.cast(mean, F32), b.cast(inverse, F32)


def _inverse_rms(b: Builder, x: Value, axes: tuple[int, ...], epsilon: float) -> Value:
    return inverse_deviation(b, b.apply(ops.ReduceMean(axes), x * x), epsilon)


def _skipped(b: Builder, x: Value, skip: Value, bias: Value | None) -> Value:
    b.need.that(2 <= skip.rank <= x.rank, f"cannot add a skip of {skip.type} to {x.type}")
    # The bias comes first, to join the product that it belongs to.
    return shaped(b, "the sum with the skip", biased(b, x, bias) + skip, *x.shape)


@lowers_microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _skipped(b, x, skip, bias)
    return *_normalised(b, total, scale, shift, epsilon), total


@lowers_microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _skipped(b, x, skip, bias)
    return *_normalised(b, total, scale, None, epsilon, centred=False), total


@lowers_unschemed("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value]:
    """ONNX Runtime's RMS norm, which it writes into the standard domain."""
    y = rms_normalization(b, x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    axes = tuple(range(b.need.axis(axis, x.rank), x.rank))
    return y, _inverse_rms(b, b.cast(x, element_type(stash_type)), axes, epsilon)


@lowers_microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    b: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """An id out of range is an error. `mask_index` counts the ones in each row of the mask."""
    tables = words, positions, segments
    return embedded(b, ids, segment_ids, position_ids, mask, tables, scale, shift, epsilon)


def embedded(
    b: Builder,
    ids: Value,
    segment_ids: Value | None,
    position_ids: Value | None,
    mask: Value | None,
    tables: tuple[Value, Value, Value | None],
    scale: Value,
    shift: Value,
    epsilon: float,
    real: Callable[[int, Value], Value] = lambda table, rows: rows,
) -> tuple[Value, Value, Value]:
    """`real` makes floats of the rows that were looked up, given the number of their table."""
    words, positions, segments = tables
    batch, length = shaped(b, "input_ids", ids, None, None).shape
    words = shaped(b, "the word embedding", words, None, None)
    positions = shaped(b, "the position embedding", positions, None, words.shape[1])
    if position_ids:
        placed = rows_of(b, positions, shaped(b, "position_ids", position_ids, None, length))
    else:
        b.need.at_most(length, positions.shape[0], "{} tokens are more than its {} positions")
        placed = b.apply(ops.Slice(0, 0, length), positions)
    total = real(0, rows_of(b, words, ids)) + real(1, placed)
    total = shaped(b, "position_ids", total, batch, length, None)
    b.need.that(bool(segment_ids) == bool(segments), "segment ids and embedding must come together")
    if segment_ids and segments:
        segments = shaped(b, "the segment embedding", segments, None, words.shape[1])
        segment_ids = shaped(b, "segment_ids", segment_ids, batch, length)
        total = total + real(2, rows_of(b, segments, segment_ids))
    counts = zeros(b, b.constant(0, I32), batch)
    if mask:
        ones = b.elementwise(ops.Equal(), shaped(b, "the mask", mask, batch, length), 1)
        counts = b.reshape(b.apply(ops.ReduceSum((1,)), b.cast(ones, I32)), (batch,))
    return _normalised(b, total, scale, shift, epsilon)[0], counts, total
