"""Forms of products and composites, spelled as the delegates' fusions expect them."""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.backends.delegates.export.writer import OnnxTensor, Writer, form
from plait.ir import F32, I32, Op, Value, dims
from plait.ops.quantise import Dequantise, Quantise
from plait.ops.resize import Resize


@form(ops.MatMul)
def matmul(w: Writer, op: Op, a: Value, b: Value) -> OnnxTensor:
    return w.op("MatMul", a, b)


@form(ops.Softmax)
def softmax(w: Writer, op: ops.Softmax, x: Value) -> OnnxTensor:
    """`LogSoftmax` is decomposed instead: the runtimes' own rounds small results to zero."""
    return w.op("Softmax", x, axis=op.axis)


@form(ops.LayerNorm)
def layer_norm(w: Writer, op: ops.LayerNorm, x: Value, *affine: Value) -> OnnxTensor | None:
    """`affine` is a scale, and then perhaps a shift."""
    first = x.rank - len(op.axes)
    shape = x.shape[first:]
    whole = op.axes and sorted(op.axes) == list(range(first, x.rank))
    if not (whole and op.centred and x.dtype == F32 and dims.at_most(1, dims.product(shape))):
        return None
    if any(each.shape != shape for each in affine):
        return None
    terms = affine or [w.op("Expand", w.constant(np.float32(1)), w.sizes(shape))]
    return w.op("LayerNormalization", x, *terms, axis=first, epsilon=float(op.epsilon))


@form(ops.Mul, fused=True)
def scaled_layer_norm(w: Writer, op: Op, y: Value, *affine: Value) -> OnnxTensor | None:
    norm = w.feeder(y, ops.LayerNorm)
    return layer_norm(w, norm[0], *norm[1], *affine) if norm else None


@form(ops.Add, fused=True)
def shifted_layer_norm(w: Writer, op: Op, y: Value, shift: Value) -> OnnxTensor | None:
    product = w.feeder(y, ops.Mul)
    return scaled_layer_norm(w, product[0], *product[1], shift) if product else None


@form(Resize)
def repeat(w: Writer, op: Resize, x: Value, scales: Value, *crop: Value) -> OnnxTensor | None:
    """Enlarging by whole factors. Runtimes round the coordinates of other resizes differently."""
    floors = op.alignment == "asymmetric" and op.rounding in ("floor", "ceil_if_shrinking")
    if scales.data is None or x.dtype != F32 or op.filter != "nearest" or not floors:
        return None
    factors = np.ones(x.rank, F32)
    for axis, size, scale in zip(op.axes, op.sizes, scales.data.tolist(), strict=True):
        if scale not in range(1, 65) or size != x.shape[axis] * int(scale):
            return None
        factors[axis] = scale
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return w.op("Resize", x, None, w.constant(factors), dtype=F32, **rounding)


def _linear(w: Writer, op_type: str, x: Value, scale: Value, zero: Value) -> OnnxTensor | None:
    """ONNX takes one scale and zero point, or one of each for every position along an axis."""
    y = w.node.output
    if x.shape != y.shape or scale.dtype != F32 or zero.shape not in ((), scale.shape):
        return None
    if scale.rank == 0:
        return w.op(op_type, x, scale, zero, dtype=y.dtype)
    axis = x.rank - scale.rank
    if scale.shape != (x.shape[axis], *[1] * (scale.rank - 1)):
        return None
    zeros = w.vector(zero) if zero.rank else w.op("Expand", zero, w.sizes(scale.shape[:1]))
    return w.op(op_type, x, w.vector(scale), zeros, dtype=y.dtype, axis=axis)


@form(Quantise)
def quantise(w: Writer, op: Quantise, x: Value, scale: Value, zero: Value) -> OnnxTensor | None:
    plain = op.precision == x.dtype == F32 and zero.dtype.char in "bBhH"
    return _linear(w, "QuantizeLinear", x, scale, zero) if plain else None


@form(Dequantise)
def dequantise(w: Writer, op: Op, x: Value, scale: Value, zero: Value) -> OnnxTensor | None:
    unshifted = x.dtype == I32 and zero.data is not None and not zero.data.any()
    plain = x.dtype.char in "bBhH" or unshifted
    return _linear(w, "DequantizeLinear", x, scale, zero) if plain else None
