"""What `precision="bf16"` means: products with weights round both operands, and sum in float32.

A skip connection around such a product reads the rounded operand too. All else stays float32:
norms, softmax, reductions, attention, Fourier transforms, outer products and depthwise
convolutions.
"""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.backends.cpu.dsl.packed import BFLOAT
from plait.backends.cpu.low_precision.ops import LowPrecision, ToBfloat
from plait.backends.cpu.lowering.conv_layout import is_depthwise
from plait.ir import F32, Value
from plait.ops import Builder
from plait.ops.conversion import BitCast
from plait.ops.elementwise import Shift
from plait.passes.patterns import const, op, var
from plait.passes.rewrite import rule

x, weights = var("x"), const("weights")


@rule(op(ops.MatMul, x, weights, name="product") | op(ops.Conv, x, weights, name="product"))
def multiply_halves(
    b: Builder, x: Value, weights: Value, product: ops.MatMul | ops.Conv
) -> Value | None:
    assert weights.data is not None
    is_conv = isinstance(product, ops.Conv)
    if x.dtype != F32 or not weights.data.size:
        return None
    if isinstance(product, ops.Conv) and is_depthwise(product, weights.shape):
        return None
    # An outer product has no pairs to multiply, and turns positions into angles.
    if not is_conv and weights.shape[-2] == 1:
        return None
    fill = [b.constant(0, BFLOAT)] * is_conv
    return b.apply(LowPrecision(product), b.apply(ToBfloat(), x), weights, *fill)


@rule(op(ToBfloat, op(ops.Reshape, x, name="view") | op(ops.Transpose, x, name="view")))
def round_before_view(b: Builder, x: Value, view: ops.Movement) -> Value:
    """There it joins the epilogue of the kernel that makes x."""
    return b.apply(view, b.apply(ToBfloat(), x))


@rule(x + var("branch"))
def skip_in_halves(b: Builder, x: Value, branch: Value) -> Value | None:
    """A skip connection reads what its branch has read, so that no float32 copy is written."""
    rounded = b.existing(ToBfloat(), x)
    if not (rounded and x.node and x.shape == branch.shape and branch.depends_on(rounded)):
        return None
    bits = b.elementwise(Shift(left=True), b.cast(rounded, np.dtype(np.uint32)), 16)
    return b.apply(BitCast(F32), bits) + branch


RULES = (multiply_halves, round_before_view, skip_in_halves)
