"""Where ONNX Runtime defines its session."""

from plait.ort.binding import IOBinding
from plait.ort.session import InferenceSession
from plait.ort.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
