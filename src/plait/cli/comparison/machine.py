"""What a measurement was taken on."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from pathlib import Path


def cpu_name() -> str:
    # On Linux, `platform` knows only the architecture.
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return platform.processor() or platform.machine()


def versions(engines: Iterable[str]) -> dict[str, str]:
    return {name: _version(name) for name in engines}


def _version(module: str) -> str:
    try:
        return version(module)
    except PackageNotFoundError:
        # A build such as onnxruntime-gpu installs the module under another name.
        return next(map(version, packages_distributions().get(module, ())), "unknown")
