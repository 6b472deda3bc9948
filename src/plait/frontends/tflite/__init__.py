"""The TFLite importer. It needs neither LiteRT nor TensorFlow."""

from plait.frontends.tflite.importer import import_model

__all__ = ["import_model"]
