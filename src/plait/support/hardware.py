"""What machine this is."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path


def cpu_name() -> str:
    # On Linux, `platform` knows only the architecture.
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return platform.processor() or platform.machine()


@cache
def cache_bytes(level: int) -> int | None:
    """The size of the first core's cache of level 2 or 3, which only Linux tells."""
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").read_text()
        return int(size.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return None


@cache
def memory_bytes() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    import psutil  # Slow to load.

    return psutil.virtual_memory().total


def cache_bytes_per_core() -> int:
    """Its own L2, and the share of L3 that is usual."""
    return (cache_bytes(2) or 512 << 10) + (2 << 20)
