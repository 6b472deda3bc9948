"""Linear quantisation, and the products of quantised tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait import ops
from plait.frontends.onnx.files import element_type
from plait.frontends.onnx.operators.layers import along_channels, matmul, product
from plait.frontends.onnx.operators.registry import lowers, passes_on
from plait.frontends.onnx.operators.windows import convolution
from plait.ir import F32, I32, DType, Op, Value, elements
from plait.ops import Builder
from plait.ops.conversion import widened
from plait.ops.integer import IntegerConv, IntegerMatMul, in_blocks
from plait.ops.quantise import Dequantise, Quantise
from plait.support.errors import UnsupportedError


@lowers("QuantizeLinear")
def quantize_linear(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """NaN gives an unspecified integer."""
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else np.dtype("u1")
    b.need.that(_is_quantised(dtype), f"cannot quantise to {dtype}")
    work = element_type(precision) if precision else scale.dtype
    if elements.kind(work) != "f" or elements.is_storage_only(work):
        work = F32
    op = Quantise(work, bool(saturate))
    zero = _zero_point(b, zero, dtype)
    return _scaled(b, op, b.cast(x, work), b.cast(scale, work), zero, axis, block_size)


@lowers("DequantizeLinear")
def dequantize_linear(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    b.need.that(x.dtype == I32 or _is_quantised(x.dtype), f"cannot dequantise {x.dtype}")
    zero = _zero_point(b, zero, x.dtype)
    y = _scaled(b, Dequantise(), x, widened(b, scale), zero, axis, block_size)
    return b.cast(y, element_type(output_dtype) if output_dtype else scale.dtype)


def _is_quantised(dtype: DType) -> bool:
    small_integer = dtype.kind in "iu" and dtype.itemsize <= 2
    return small_integer or (
        elements.is_storage_only(dtype) and not elements.is_power_of_two(dtype)
    )


def _zero_point(b: Builder, zero: Value | None, dtype: DType) -> Value:
    zero = zero or b.constant(0, dtype)
    b.need.that(zero.dtype == dtype, f"expected a zero point of {dtype}, found {zero.dtype}")
    return zero


def _scaled(
    b: Builder, op: Op, x: Value, scale: Value, zero: Value, axis: int, block_size: int
) -> Value:
    """Apply `op` with a scale and a zero point for the tensor, for each slice or for each block."""
    b.need.that(block_size >= 0, f"the block size is {block_size}")
    if block_size and scale.type.size != 1:
        return _blocked(b, op, x, scale, zero, b.need.axis(axis, x.rank), block_size)
    y = b.apply(op, x, _along(b, scale, x, axis), _along(b, zero, x, axis))
    return b.reshape(y, x.shape)


def _along(b: Builder, given: Value, x: Value, axis: int) -> Value:
    """Shape one number, or one for each position along `axis`, to broadcast against x."""
    if given.type.size == 1:
        return b.reshape(given, ())
    b.need.that(given.rank == 1, f"expected a scalar or a vector, found {given.type}")
    axis, (count,) = b.need.axis(axis, x.rank), given.shape
    complaint = "expected one scale and zero point, or {}, found {}"
    b.need.zero((count - 1) * (count - x.shape[axis]), complaint, x.shape[axis], count)
    return b.reshape(given, (count, *[1] * (x.rank - axis - 1)))


def _blocked(
    b: Builder, op: Op, x: Value, scale: Value, zero: Value, axis: int, size: int
) -> Value:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = in_blocks(b, x, axis, min(size, max(length, 1)) if isinstance(length, int) else size)
    count, width = blocks.shape[axis : axis + 2]

    def per_block(given: Value) -> Value:
        b.need.that(given.rank == x.rank, f"{given.type} does not describe blocks of {x.type}")
        for expected, found in zip((*before, count, *after), given.shape, strict=True):
            b.need.equal(expected, found, "expected {} scales and zero points on an axis, found {}")
        return b.reshape(given, (*before, count, 1, *after))

    y = b.apply(op, blocks, per_block(scale), per_block(zero) if zero.rank else zero)
    return b.apply(ops.Slice(axis, 0, length), b.reshape(y, (*before, count * width, *after)))


@lowers("MatMulInteger")
def matmul_integer(
    b: Builder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    b.need.that(min(x.rank, y.rank) > 0, f"cannot multiply {x.type} by {y.type}")
    zeros = _byte_zero(b, x_zero and _per_row(b, x_zero, x), x), _byte_zero(b, y_zero, y)
    return product(b, IntegerMatMul(), x, y, *zeros)


@lowers("QLinearMatMul")
def qlinear_matmul(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    if elements.is_storage_only(x.dtype) or elements.is_storage_only(y.dtype):
        left = _real(b, x, _per_row(b, x_scale, x), _per_row(b, x_zero, x))
        total = matmul(b, left, _real(b, y, y_scale, y_zero))
        scale, zero = (_per_row(b, each, x) for each in (b.cast(scale, F32), zero))
        return b.reshape(b.apply(Quantise(F32), total, scale, zero), total.shape)
    total = matmul_integer(b, x, y, x_zero, y_zero)
    x_scale, scale, zero = (_per_row(b, each, x) for each in (x_scale, scale, zero))
    return requantised(b, total, x_scale, y_scale, scale, zero)


def _real(b: Builder, x: Value, scale: Value, zero: Value) -> Value:
    return b.apply(Dequantise(), x, b.cast(scale, F32), _zero_point(b, zero, x.dtype))


@lowers("ConvInteger")
@passes_on(convolution)
def conv_integer(
    b: Builder,
    x: Value,
    filters: Value,
    x_zero: Value | None = None,
    filter_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    b.need.that(x.rank == filters.rank > 2, f"{filters.type} are not filters for {x.type}")
    conv = convolution(b, x, filters, **attributes)
    x_zero = _byte_zero(b, x_zero and _along(b, x_zero, x, 1), x)
    filter_zero = _byte_zero(b, filter_zero and _along(b, filter_zero, filters, 0), filters)
    return b.apply(IntegerConv(conv), x, filters, x_zero, filter_zero)


@lowers("QLinearConv")
def qlinear_conv(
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
    **attributes: Any,
) -> Value:
    total = conv_integer(b, x, filters, x_zero, filter_zero, **attributes)
    total = total + along_channels(b, bias, total) if bias else total
    for each in (x_scale, scale, zero):
        b.need.equal(1, each.type.size, "expected {} scale and zero point, found {}")
    parameters = (_along(b, each, total, 1) for each in (x_scale, filter_scale, scale, zero))
    return requantised(b, total, *parameters)


def _per_row(b: Builder, given: Value, x: Value) -> Value:
    return _along(b, given, x, -2) if given.rank == 1 and x.rank > 1 else given


def _byte_zero(b: Builder, zero: Value | None, x: Value) -> Value:
    if elements.is_storage_only(x.dtype):
        raise UnsupportedError(f"products of {x.dtype} have no lowering")
    return _zero_point(b, zero, x.dtype)


def requantised(
    b: Builder, total: Value, x_scale: Value, y_scale: Value, scale: Value, zero: Value
) -> Value:
    b.need.kind("f", x_scale.type, y_scale.type, scale.type)
    b.need.that(_is_quantised(zero.dtype), f"cannot quantise to {zero.dtype}")
    factor = b.cast(x_scale, F32) * b.cast(y_scale, F32) / b.cast(scale, F32)
    y = b.apply(Quantise(F32), b.cast(total, F32) * factor, b.constant(1, F32), zero)
    return b.reshape(y, total.shape)
