"""One small function per ONNX operator, in one file per family."""

from importlib import import_module
from pkgutil import iter_modules

from plait.frontends.onnx.operators.registry import find_lowering, operator_names

__all__ = ["find_lowering", "operator_names"]

# Each family's module enters its lowerings in the table as it is imported.
for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
