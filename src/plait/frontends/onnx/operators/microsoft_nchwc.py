"""The operators of ONNX Runtime's blocked layout, which its highest optimisation level writes.

A blocked tensor is declared as [N, C, H, W], but holds [N, C / block, H, W, block]. Each operator
here is the ordinary one between two changes of layout. Those cancel as the graph is built, so the
compiler sees the network as it was before.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from plait import ops
from plait.frontends.common.movement import to_nchw, to_nhwc
from plait.frontends.onnx.nchwc_blocks import DOMAIN
from plait.frontends.onnx.operators import pools
from plait.frontends.onnx.operators.microsoft_layers import fused_conv
from plait.frontends.onnx.operators.operands import one_of, quotient, shaped
from plait.frontends.onnx.operators.registry import Function, passes_on
from plait.frontends.onnx.operators.resize import resize
from plait.frontends.onnx.operators.unschemed import lowers_unschemed
from plait.frontends.onnx.operators.windows import window_of
from plait.ir import F32, Shape, Value, dims
from plait.ops import Builder
from plait.ops.evaluator import builder_for

_INTO_BLOCKS = ops.Transpose((0, 1, 3, 4, 2))
# Past so many element-wise ops, the layout is changed and not cancelled.
_DEEPEST = 64


def _lowers(name: str) -> Callable[[Function], Function]:
    """The catalogue gives each its `block`."""
    return lowers_unschemed(f"{DOMAIN}.{name}")


def _blocked(b: Builder, x: Value, block: int) -> Value:
    batch, channels, *space = x.shape
    split = b.reshape(x, (batch, quotient(b, channels, block, "lanes"), block, *space))
    return b.reshape(b.apply(_INTO_BLOCKS, split), x.shape)


def _planar(b: Builder, x: Value, block: int) -> Value:
    """Undoes `_blocked`, also through the standard operators that are run on blocked tensors.

    To broadcast, those are given the five axes that a tensor really has.
    """

    def meant(shape: Shape) -> Shape | None:
        if len(shape) == 5 and shape[4] == block:
            return shape[0], shape[1] * block, *shape[2:4]
        return shape if len(shape) == 4 and shape[1] % block == 0 else None

    def keeps_layout(y: Value, operands: Sequence[Value]) -> bool:
        if isinstance(y.op, ops.Reshape):
            return meant(operands[0].shape) == meant(y.shape)
        if isinstance(y.op, ops.Concat):
            return y.op.axis == 1 and all(meant(each.shape) for each in operands)
        return isinstance(y.op, ops.Elementwise | ops.Activation) and all(
            each.rank == 0 or each.shape == y.shape or (y.rank == 5 and aligns(each, y))
            for each in operands
        )

    def aligns(operand: Value, y: Value) -> bool:
        return operand.rank == 5 and operand.shape[1::3] == y.shape[1::3]

    @cache
    def undone(y: Value, depth: int) -> Value:
        if y.rank == 0:
            return y
        shape = meant(y.shape) or y.shape
        if y.node and y.op == _INTO_BLOCKS:
            (split,) = y.node.inputs
            whole = split.node.inputs[0] if split.node and type(split.op) is ops.Reshape else split
            return b.reshape(whole, shape)
        if y.node and depth and meant(y.shape) and keeps_layout(y, y.node.inputs):
            operands = [undone(each, depth - 1) for each in y.node.inputs]
            return operands[0] if type(y.op) is ops.Reshape else b.apply(y.node.op, *operands)
        batch, channels, *space = shape
        lanes = b.reshape(y, (batch, quotient(b, channels, block, "lanes"), *space, block))
        return b.reshape(b.transpose(lanes, (0, 1, 4, 2, 3)), shape)

    return undone(_image(b, x), _DEEPEST)


def _image(b: Builder, x: Value) -> Value:
    return shaped(b, "an image", x, None, None, None, None)


@_lowers("ReorderInput")
def reorder_input(b: Builder, x: Value, *, block: int, channels_last: int = 0) -> Value:
    """The width of a block is that of the machine that saved the file. Where no size in the file
    shows it, Plait warns, and assumes this machine's, as ONNX Runtime always does.
    """
    x = to_nchw(b, _image(b, x)) if channels_last else _image(b, x)
    if (missing := dims.ceil_div(x.shape[1], block) * block - x.shape[1]) != 0:
        x = b.apply(ops.Pad((0, 0, 0, 0), (0, missing, 0, 0)), x, b.constant(0, x.dtype))
    return _blocked(b, x, block)


@_lowers("ReorderOutput")
def reorder_output(
    b: Builder, x: Value, *, block: int, channels: int, channels_last: int = 0
) -> Value:
    x = _planar(b, x, block)
    b.need.that(channels > 0, f"expected at least one channel, found {channels}")
    b.need.at_most(channels, x.shape[1], "cannot take {} channels of {}")
    y = b.apply(ops.Slice(1, 0, channels), x)
    return to_nhwc(b, y) if channels_last else y


@_lowers("Conv")
@passes_on(fused_conv)
def conv(
    b: Builder,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    block: int,
    **attributes: Any,
) -> Value:
    outputs, inputs, *taps = shaped(b, "the filters", filters, None, None, None, None).shape
    # Less than a block of inputs is not blocked: in a depthwise filter, or at a network's start.
    lanes = 1 if dims.at_most(inputs, block - 1) else block
    if lanes == block or attributes.get("group", 1) > 1:
        x = _planar(b, x, block)
    blocks = quotient(b, outputs, block, "lanes"), quotient(b, inputs, lanes, "lanes")
    work = builder_for(b, filters)
    stored = work.reshape(filters, (*blocks, *taps, lanes, block))
    filters = work.reshape(work.transpose(stored, (0, 5, 1, 4, 2, 3)), filters.shape)
    residual = residual and _planar(b, residual, block)
    return _blocked(b, fused_conv(b, x, filters, bias, residual, **attributes), block)


@_lowers("MaxPool")
@passes_on(window_of)
def max_pool(
    b: Builder,
    x: Value,
    *,
    block: int,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    **attributes: Any,
) -> Value:
    attributes.update(kernel_shape=kernel_shape, ceil_mode=ceil_mode)
    (y,) = pools.max_pool(b, _planar(b, x, block), output_count=1, **attributes)
    return _blocked(b, y, block)


@_lowers("AveragePool")
@passes_on(pools.average_pool)
def average_pool(b: Builder, x: Value, *, block: int, **attributes: Any) -> Value:
    return _blocked(b, pools.average_pool(b, _planar(b, x, block), **attributes), block)


@_lowers("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value, *, block: int) -> Value:
    return _blocked(b, pools.global_max_pool(b, _planar(b, x, block)), block)


@_lowers("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value, *, block: int) -> Value:
    return _blocked(b, pools.global_average_pool(b, _planar(b, x, block)), block)


@_lowers("Upsample")
def upsample(
    b: Builder,
    x: Value,
    *,
    block: int,
    scales: Sequence[int],
    mode: str = "nearest",
    coordinate_transformation_mode: str = "asymmetric",
) -> Value:
    b.need.that(list(scales[:2]) == [1, 1], f"only space can be scaled, found {list(scales)}")
    y = resize(
        b,
        _planar(b, x, block),
        scales=b.constant(scales, F32),
        mode=one_of(b, "mode", mode, ("nearest", "linear")),
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode="floor",
    )
    return _blocked(b, y, block)
