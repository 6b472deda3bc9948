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
        if not isinstance(self.strict, bool):
            raise InputError(f"strict must be True or False, found {self.strict!r}")
        whole = isinstance(self.threads, Integral) and not isinstance(self.threads, bool)
        if not whole or not 1 <= self.threads <= MAX_THREADS:
            raise InputError(
                f"threads must be a whole number from 1 to {MAX_THREADS}, found {self.threads!r}"
            )
        object.__setattr__(self, "threads", int(self.threads))  # NumPy's integers would wrap.


def allowed_threads() -> int:
    """How many threads this process's affinity mask and cgroup quota can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS, *cgroup_quotas())


def cgroup_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota, in whole cores, of this process's cgroup and of each one above it."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if controllers:
                folder = mount / controllers / level
                limit = " ".join(_read(folder / f"cpu.cfs_{p}_us") for p in ("quota", "period"))
            else:
                limit = _read(mount / level / "cpu.max")
            match limit.split():
                case [quota, period] if quota.isdigit() and period.isdigit() and int(period):
                    yield max(math.ceil(int(quota) / int(period)), 1)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
