"""The TFLite importer. It needs neither LiteRT nor TensorFlow."""

from plait.formats.tflite.importer import import_model
from plait.formats.tflite.reader import is_tflite

__all__ = ["import_model", "is_tflite"]
