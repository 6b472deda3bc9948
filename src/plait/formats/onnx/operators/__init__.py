"""One small function per ONNX operator, in one file per family."""

from plait.formats.onnx.operators import arithmetic, control, layers, shapes, windows
from plait.formats.onnx.operators.registry import find_lowering, operator_names

__all__ = [
    "arithmetic",
    "control",
    "find_lowering",
    "layers",
    "operator_names",
    "shapes",
    "windows",
]
