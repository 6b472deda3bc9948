"""One small function per ATen operator, in one file per family."""

from importlib import import_module
from pkgutil import iter_modules

# Each family's module enters its lowerings in the table as it is imported.
for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
