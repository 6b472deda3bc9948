"""ONNX Runtime's extension module. Its exceptions are names for Plait's of the same cases."""

from typing import Any

from plait.ort.description import ModelMetadata, NodeArg
from plait.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from plait.ort.providers import get_all_providers, get_available_providers, get_device
from plait.support import real_onnxruntime
from plait.support.errors import BackendError, InputError, ModelError, PlaitError, UnsupportedError

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
]

Fail = PlaitError
InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = NoModel = NoSuchFile = ModelError
NotImplemented = UnsupportedError
EngineError = EPFail = RuntimeException = BackendError


def __getattr__(name: str) -> Any:
    """The real package's quantisers pack their weights with functions of its own, on arrays."""
    if name.startswith("quantize_") and real_onnxruntime.is_installed():
        return getattr(real_onnxruntime.load().capi.onnxruntime_pybind11_state, name)
    raise AttributeError(f"Plait's stand-in for ONNX Runtime's extension has no {name!r}")
