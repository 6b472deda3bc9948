"""Operators of TensorFlow's that tf2onnx leaves in a model, though ONNX does not define them."""

from __future__ import annotations

from plait import ops
from plait.frontends.onnx.operators.unschemed import lowers_unschemed
from plait.ir import Value
from plait.ops import Builder


@lowers_unschemed("Erfc")
def erfc(b: Builder, x: Value) -> Value:
    """From tf2onnx, for Keras's GELU. It is 1 - erf, so its error is absolute, not relative."""
    return 1 - b.apply(ops.Erf(), x)
