"""One small function per ONNX operator, in one file per family."""

from plait.frontends.common.lowering import import_families
from plait.frontends.onnx.operators.registry import find_lowering, operator_names

__all__ = ["find_lowering", "operator_names"]

import_families(__name__)
