"""Gathers the cases that each family's module adds to the table."""

from importlib import import_module
from pkgutil import iter_modules

from tests.cases.table import CASES, DECLARATIONS

__all__ = ["CASES", "DECLARATIONS"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
