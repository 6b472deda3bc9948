"""The one way in which Plait imports ONNX Runtime, whose name `plait.ort.install` may have taken.

Both packages import their own parts by that name, so each has a set of entries for `sys.modules`.
The real package's are in place only while it is being imported.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

NAME = "onnxruntime"
# The real package's subpackages that are plain Python, and work on either package.
TOOLS = frozenset({"backend", "datasets", "quantization", "tools", "transformers"})
# The last part of the entry in `sys.path` through which child processes get the stand-in.
STAND_IN_FOLDER = "path_entry"

_lock = threading.RLock()
# The real package's entries, once they have been displaced.
_displaced: dict[str, ModuleType] | None = None


def load() -> ModuleType:
    global _displaced
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read as it is imported.
    if _displaced is None:
        # In a child process, this very import may put the stand-in in place.
        module = importlib.import_module(NAME)
        if _displaced is None:
            return module
    with _lock:
        if NAME not in _displaced:
            stand_ins = _swap({})
            try:
                _import()
                _displaced = _swap({})
            finally:
                _swap(stand_ins)
        return _displaced[NAME]


def is_installed() -> bool:
    return _spec() is not None


def folders() -> list[str]:
    """The real package's `__path__`, which is found without importing it."""
    spec = _spec()
    return list(spec.submodule_search_locations or ()) if spec else []


def displace(stand_ins: Mapping[str, ModuleType]) -> None:
    """From now on, `import onnxruntime` gives these modules."""
    global _displaced
    with _lock:
        previous = _swap(stand_ins)
        if _displaced is None:
            _displaced = previous


def _spec() -> ModuleSpec | None:
    path = [entry for entry in sys.path if os.path.basename(entry) != STAND_IN_FOLDER]
    specs = (each.find_spec(NAME, path if each is PathFinder else None) for each in sys.meta_path)
    return next(filter(None, specs), None)


def _import() -> None:
    spec = _spec()
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"No module named {NAME!r}", name=NAME)
    module = sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _swap(entries: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    """The tools stay, since a second copy would have enumerations unequal to the first's."""
    parts = {name: name.split(".") for name in list(sys.modules)}
    names = [
        name for name, path in parts.items() if path[0] == NAME and TOOLS.isdisjoint(path[1:2])
    ]
    previous = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(entries)
    return previous
