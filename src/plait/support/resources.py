"""How many of the machine's cores, and how much of its memory, this process may use."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from plait.support.hardware import memory_bytes
from plait.support.interrupts import reraise_interrupt

MAX_THREADS = 256

_granted_threads: int | None = None

_MEMORY_V2 = "memory.max", "memory.current", "inactive_file"
_MEMORY_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def grant_threads(count: int) -> None:
    """Keep to a share of the cores that a scheduler has given this process, but does not enforce.

    It also overrules the `threads` of a model that arrives from another process.
    """
    global _granted_threads
    _granted_threads = min(count, MAX_THREADS)


def has_grant() -> bool:
    return _granted_threads is not None


def allowed_threads() -> int:
    """The threads granted, or as many as the affinity mask and the cgroup quota can keep busy."""
    if _granted_threads:
        return _granted_threads
    return min(_affinity() or os.cpu_count() or 1, MAX_THREADS, *cgroup_quotas())


def _affinity() -> int | None:
    if sys.platform == "win32":
        from plait.support import win32

        return win32.affinity()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


@cache
def allowed_memory(root: Path = Path("/")) -> int:
    """The bytes that the machine has, or the least of the cgroups' limits."""
    files = (folder / names[0] for folder in _cgroups(root) for names in (_MEMORY_V2, _MEMORY_V1))
    limits = (_read(file).strip() for file in files)
    return min([memory_bytes(), *(int(limit) for limit in limits if limit.isdigit())])


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that are free on the machine, and within each cgroup's limit."""
    import psutil  # Slow to load.

    free = [psutil.virtual_memory().available]
    for folder in _cgroups(root):
        for names in (_MEMORY_V2, _MEMORY_V1):
            limit, used = (_read(folder / name).strip() for name in names[:2])
            if limit.isdigit() and used.isdigit():
                # Files that were read lately count as used, but would make room.
                idle = re.search(rf"^{names[2]} (\d+)", _read(folder / "memory.stat"), re.M)
                free.append(int(limit) - int(used) + (int(idle[1]) if idle else 0))
    return max(min(free), 1)


@cache
def cgroup_quotas(root: Path = Path("/")) -> tuple[int, ...]:
    """The CPU quota, in whole cores, of this process's cgroup and of each one above it."""
    quotas = []
    for folder in _cgroups(root):
        older = " ".join(_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period"))
        match (_read(folder / "cpu.max") or older).split():
            case [quota, period] if quota.isdigit() and period.isdigit() and int(period):
                quotas.append(max(math.ceil(int(quota) / int(period)), 1))
    return tuple(quotas)


def _cgroups(root: Path) -> Iterator[Path]:
    """In version 1, each set of controllers has a tree of its own."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or {"cpu", "memory"}.intersection(controllers.split(",")):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / g for g in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        # Most are absent, and telling an error from an interrupt takes longer than asking.
        return os.fsdecode(path.read_bytes()) if os.access(path, os.R_OK) else ""
    except OSError as error:
        reraise_interrupt(error)
        return ""
