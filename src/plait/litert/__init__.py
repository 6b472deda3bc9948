"""LiteRT's Python interface, on Plait: `from plait.litert import Interpreter`."""

from __future__ import annotations

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from plait.litert import interpreter
from plait.litert.interpreter import (
    Delegate,
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)
from plait.support.real_litert import LITERT, TFLITE_RUNTIME

# The releases whose interface this follows. Libraries compare them with the oldest that they take.
_VERSIONS = {LITERT: "2.4.1", TFLITE_RUNTIME: "2.14.0"}

__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "install",
    "interpreter",
    "load_delegate",
]


def install() -> None:
    """Put Plait's `interpreter` into `ai_edge_litert` and `tflite_runtime`, for later imports.

    Child processes get it too. Any other module of those packages remains the real one.
    """
    for real, version in _VERSIONS.items():
        spec = ModuleSpec(real.name, None, is_package=True)
        spec.submodule_search_locations = real.folders()
        package = module_from_spec(spec)
        vars(package).update(__file__=__file__, __version__=version, interpreter=interpreter)
        vars(package)["__getattr__"] = partial(_imported, real.name)
        modules = {real.name: package, f"{real.name}.interpreter": interpreter}
        real.displace(modules, Path(__file__).parent)


def _imported(package: str, name: str) -> ModuleType:
    """A module that was imported before `install` is an attribute only of the real package."""
    if module := sys.modules.get(f"{package}.{name}"):
        return module
    raise AttributeError(f"module {package!r} has no attribute {name!r}")
