"""Forms of convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait import ops
from plait.backends.delegates.export.movement import padded
from plait.backends.delegates.export.reductions import only_nan
from plait.backends.delegates.export.writer import NoForm, OnnxTensor, Writer, form
from plait.ir import Dim, Op, Value, elements
from plait.ops.reduce import lowest
from plait.ops.window import ConvTranspose


def _geometry(op: ops.Windowed, pads: Sequence[Dim] | None = None) -> dict[str, Any]:
    if not op.window:
        raise NoForm("ONNX has no window without axes")
    return {
        "kernel_shape": [sweep.size for sweep in op.window],
        "strides": [sweep.stride for sweep in op.window],
        "dilations": [sweep.dilation for sweep in op.window],
        "pads": pads or [0] * 2 * len(op.window),
    }


def _own_pads(op: ops.Windowed) -> list[Dim] | None:
    """The padding, if it can be an attribute. That of a pool must be less than its window."""
    pads = [sweep.before for sweep in op.window] + [sweep.after for sweep in op.window]
    for amount, sweep in zip(pads, op.window * 2, strict=True):
        if not isinstance(amount, int) or amount < 0:
            return None
        if isinstance(op, ops.Pool) and amount > 0 and (amount >= sweep.size or sweep.dilation > 1):
            return None
    return pads


def _surrounded(
    w: Writer, op: ops.Windowed, x: Value | OnnxTensor, fill: float, sign: int = 1
) -> OnnxTensor:
    """Apply the padding that cannot be an attribute."""
    if _own_pads(op):
        return w.tensor(x)
    before = [0, 0, *(sign * sweep.before for sweep in op.window)]
    return padded(w, x, before, [0, 0, *(sign * sweep.after for sweep in op.window)], fill)


@form(ops.Conv)
def conv(
    w: Writer, op: ops.Conv, x: Value, filters: Value, *bias: Value | OnnxTensor
) -> OnnxTensor:
    geometry = _geometry(op, _own_pads(op))
    return w.op("Conv", _surrounded(w, op, x, 0), filters, *bias, group=op.groups, **geometry)


@form(ops.Add, fused=True)
def biased_conv(w: Writer, op: Op, y: Value, bias: Value) -> OnnxTensor | None:
    if not (convolution := w.feeder(y, ops.Conv)):
        return None
    if (1,) * (y.rank - bias.rank) + bias.shape != (1, y.shape[1], *[1] * (y.rank - 2)):
        return None
    # A quantised bias is recognised only if nothing comes between it and the convolution.
    reshaped = w.feeder(bias, ops.Reshape)
    vector = w.vector(reshaped[1][0] if reshaped else bias)
    return conv(w, convolution[0], *convolution[1], vector)


@form(ConvTranspose)
def conv_transpose(w: Writer, op: ConvTranspose, x: Value, filters: Value) -> OnnxTensor:
    outputs, inputs, *taps = filters.shape
    grouped = w.reshape(filters, (op.groups, outputs // op.groups, inputs, *taps))
    swapped = w.op("Transpose", grouped, perm=(0, 2, 1, *range(3, filters.rank + 1)))
    by_input = w.reshape(swapped, (op.groups * inputs, outputs // op.groups, *taps))
    y = w.op("ConvTranspose", x, by_input, group=op.groups, **_geometry(op, _own_pads(op)))
    return _surrounded(w, op, y, 0, sign=-1)


def _pooled(
    w: Writer, op_type: str, op: ops.Pool, x: Value | OnnxTensor, fill: float
) -> OnnxTensor:
    return w.op(op_type, _surrounded(w, op, x, fill), **_geometry(op, _own_pads(op)))


@form(ops.MaxPool)
def max_pool(w: Writer, op: ops.MaxPool, x: Value) -> OnnxTensor:
    if elements.kind(x.dtype) != "f":
        return _pooled(w, "MaxPool", op, x, lowest(x.dtype))
    # Runtimes start from the lowest finite number. Doubled, that is the -inf that it stands for.
    halves = _pooled(w, "MaxPool", op, w.op("Mul", x, 0.5), lowest(x.dtype))
    greatest = w.op("Add", halves, halves)
    return w.op("Add", greatest, _pooled(w, "AveragePool", op, only_nan(w, x), 0))


@form(ops.AveragePool)
def average_pool(w: Writer, op: ops.AveragePool, x: Value) -> OnnxTensor:
    mean = _pooled(w, "AveragePool", op, x, 0)
    if _own_pads(op):
        return mean
    ones = w.op("Expand", w.constant(1, x.dtype), w.sizes((1, 1, *x.shape[2:])))
    return w.op("Div", mean, _pooled(w, "AveragePool", op, ones, 0))
