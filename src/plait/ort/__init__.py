"""ONNX Runtime's Python interface, on Plait: `import plait.ort as onnxruntime`."""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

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
    """Make `import onnxruntime` give this module from now on, here and in child processes."""
    real = real_onnxruntime.PACKAGE
    ours = {name: m for name, m in sys.modules.copy().items() if name.startswith(capi.__name__)}
    ours[__name__] = sys.modules[__name__]
    modules = {real.name + name.removeprefix(__name__): m for name, m in ours.items()}
    real.displace(modules, Path(__file__).parent)
    # This finds the real package's tools. It comes first for those, such as onnxruntime-genai,
    # that look in `__path__[0]` for the shared library.
    __path__[:] = dict.fromkeys([*real.folders(), *__path__])


def __getattr__(name: str) -> ModuleType:
    """`quantization`, `transformers` and the other tools are the real package's."""
    if name in real_onnxruntime.TOOLS and real_onnxruntime.is_installed():
        return import_module(f"{real_onnxruntime.PACKAGE.name}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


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
