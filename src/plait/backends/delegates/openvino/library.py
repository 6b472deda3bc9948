"""Imports OpenVINO without letting it report that, and holds the process's one `Core`."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from functools import cache
from typing import Any

from plait.support.errors import BackendError

_TELEMETRY = "openvino_telemetry"
_lock = threading.Lock()
# Whether it was loaded before a fork. It then counts on threads that this process does not have.
is_inherited = False


def load() -> Any:
    """Importing `openvino` sends an event, unless the user has opted out.

    Not every release of its telemetry package heeds the variable, so that package is also hidden
    meanwhile. OpenVINO then takes a stub in its place.
    """
    with _lock:
        os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
        hidden = _TELEMETRY not in sys.modules
        if hidden:
            sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
        try:
            return importlib.import_module("openvino")
        except ImportError as error:
            raise BackendError(
                f"the backend 'openvino' cannot start ({error}): "
                "install it with `pip install openvino`"
            ) from error
        finally:
            if hidden:
                del sys.modules[_TELEMETRY]


@cache
def core() -> Any:
    return load().Core()


def _after_fork() -> None:
    global is_inherited
    is_inherited = "openvino" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
