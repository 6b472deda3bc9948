"""The inner modules of ONNX Runtime that libraries import from."""

from plait.ort.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
