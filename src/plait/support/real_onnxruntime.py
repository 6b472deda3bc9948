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
from types import ModuleType

NAME = "onnxruntime"

_lock = threading.RLock()
# The real package's entries, once they have been displaced.
_displaced: dict[str, ModuleType] | None = None


def load() -> ModuleType:
    global _displaced
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read as it is imported.
    with _lock:
        if _displaced is None:
            return importlib.import_module(NAME)
        stand_ins = _swap(_displaced)
        try:
            return importlib.import_module(NAME)
        finally:
            _displaced = _swap(stand_ins)


def is_installed() -> bool:
    with _lock:
        if _displaced is None:
            return importlib.util.find_spec(NAME) is not None
        return any(finder.find_spec(NAME, None) for finder in sys.meta_path)


def displace(stand_ins: Mapping[str, ModuleType]) -> None:
    """From now on, `import onnxruntime` gives these modules."""
    global _displaced
    with _lock:
        previous = _swap(stand_ins)
        if _displaced is None:
            _displaced = previous


def _swap(entries: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == NAME]
    previous = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(entries)
    return previous
