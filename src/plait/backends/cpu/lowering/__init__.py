"""The shape fixer: turns a fused graph into kernel steps on strided tensors."""

from importlib import import_module
from pkgutil import iter_modules

from plait.backends.cpu.lowering.rules import RULES
from plait.backends.cpu.lowering.schedule import KernelCall, KernelSpec, Schedule
from plait.backends.cpu.lowering.shape_fixer import fix_shapes
from plait.backends.tensor import Buffer, Tensor

__all__ = ["RULES", "Buffer", "KernelCall", "KernelSpec", "Schedule", "Tensor", "fix_shapes"]

# Each family's module enters its rules in the table as it is imported.
for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
