"""The ONNX importer."""

from plait.frontends.onnx.importer import import_model

__all__ = ["import_model"]
