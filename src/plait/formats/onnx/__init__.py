"""The ONNX importer."""

from plait.formats.onnx.importer import import_model

__all__ = ["import_model"]
