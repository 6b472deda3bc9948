"""ONNX Runtime's Python interface, on Plait: `import plait.ort as onnxruntime`."""

from __future__ import annotations

import sys

from plait.ort import capi
from plait.ort.binding import IOBinding
from plait.ort.description import ModelMetadata, NodeArg
from plait.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from plait.ort.providers import get_all_providers, get_available_providers, get_device
from plait.ort.session import InferenceSession
from plait.ort.values import OrtValue
from plait.support import real_onnxruntime
from plait.support.errors import InputError

# The release whose interface this follows. Libraries compare it with the oldest that they support.
__version__ = "1.32.0"

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def install() -> None:
    """Make `import onnxruntime` give this module, for the libraries that are imported later."""
    ours = {name: m for name, m in sys.modules.copy().items() if name.startswith(capi.__name__)}
    ours[__name__] = sys.modules[__name__]
    real_onnxruntime.displace(
        {real_onnxruntime.NAME + name.removeprefix(__name__): m for name, m in ours.items()}
    )


def get_version_string() -> str:
    return __version__


def set_default_logger_severity(severity: int) -> None:
    """Plait keeps no log of this kind: it reports through `warnings` and exceptions."""
    if severity not in range(5):
        raise InputError(f"the severity must be from 0 (verbose) to 4 (fatal), found {severity!r}")


def set_default_logger_verbosity(verbosity: int) -> None:
    """Plait keeps no log of this kind."""


def disable_telemetry_events() -> None:
    """Plait has no telemetry."""


def enable_telemetry_events() -> None:
    """Plait has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Plait needs none of these libraries."""
