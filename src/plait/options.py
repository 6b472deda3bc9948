"""The options of `plait.load`, checked once."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from plait.errors import InputError

MAX_THREADS = 256


@dataclass(frozen=True)
class Options:
    backends: tuple[str, ...]
    strict: bool
    threads: int

    def __post_init__(self) -> None:
        if not self.backends:
            raise InputError("backends is empty: name at least one, such as ['cpu']")
        if not isinstance(self.threads, Integral) or not 1 <= self.threads <= MAX_THREADS:
            raise InputError(
                f"threads must be a whole number from 1 to {MAX_THREADS}, found {self.threads!r}"
            )


def allowed_threads() -> int:
    """How many threads this process's affinity mask and cgroup quota can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS, *cgroup_quotas())


def cgroup_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota, in whole cores, of this process's cgroup and of each one above it."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if controllers:
                folder = mount / controllers / level
                limit = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
            else:
                limit = _read(mount / level / "cpu.max")
            match limit.split():
                case [quota, period] if quota.isdigit():
                    yield math.ceil(int(quota) / int(period))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
