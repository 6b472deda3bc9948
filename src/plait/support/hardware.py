"""What machine this is."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

if sys.platform == "win32":
    from plait.support import win32


def cpu_name() -> str:
    """`platform` knows only the architecture, or on Windows the family's number."""
    name = ""
    with suppress(OSError):
        if sys.platform == "win32":
            name = win32.cpu_name()
        elif sys.platform == "darwin":
            name = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
        elif match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            name = match[1]
    return name or platform.processor() or platform.machine()


@cache
def l2_bytes() -> int | None:
    """The cache of level 2 that a fast core can count on, if the system tells."""
    if sys.platform == "win32":
        return win32.cache_bytes(2)
    if sys.platform == "darwin":
        return _mac_l2_bytes()
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return None


def _mac_l2_bytes() -> int | None:
    """A cluster of Apple's cores shares one, and `hw.l2cachesize` is the slow cluster's."""

    def number(name: str) -> int:
        return int.from_bytes(_sysctl(f"hw.{name}"), sys.byteorder)

    size, sharing, cores, threads = (
        number(f"perflevel0.{name}")
        for name in ("l2cachesize", "cpusperl2", "physicalcpu", "logicalcpu")
    )
    if size and sharing and cores:
        return size * threads // (sharing * cores)
    # Before macOS 12, the levels have no names, and the one CPU of Apple's has clusters of four.
    return number("l2cachesize") // (4 if number("optional.arm64") else 1) or None


def _sysctl(name: str) -> bytes:
    """Empty if macOS does not know the name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


@cache
def memory_bytes() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    import psutil  # Slow to load.

    return psutil.virtual_memory().total


def cache_bytes_per_core() -> int:
    """Its own L2, and the share of L3 that is usual."""
    return (l2_bytes() or 512 << 10) + (2 << 20)
