"""The options of `plait.load`, checked once."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path

from platformdirs import user_cache_path

from plait.errors import InputError

MAX_THREADS = 256
PLACEMENTS = ("priority", "measured")
EXECUTORS = ("linear", "dataflow", "parallel")


@dataclass(frozen=True)
class Options:
    backends: tuple[str, ...] = ("cpu",)
    strict: bool = False
    threads: int = 1
    placement: str = "priority"
    pin: Mapping[str, str] = field(default_factory=dict)
    executor: str | None = None
    cache_dir: Path | None = None  # None keeps nothing on disk.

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
        if self.placement not in PLACEMENTS:
            raise InputError(f"placement must be one of {PLACEMENTS}, found {self.placement!r}")
        if self.executor is not None and self.executor not in EXECUTORS:
            raise InputError(f"executor must be one of {EXECUTORS}, found {self.executor!r}")
        pairs = self.pin.items() if isinstance(self.pin, Mapping) else [(None,)]
        if not all(isinstance(name, str) for pair in pairs for name in pair):
            raise InputError(
                f"pin must be a dict from node names or op types to backends, found {self.pin!r}"
            )
        object.__setattr__(self, "pin", dict(self.pin))


def cache_folder(given: object) -> Path | None:
    """The meaning of the option `cache_dir`."""
    if given is False:
        return None
    if given is None or given is True:
        given = os.environ.get("PLAIT_CACHE_DIR") or user_cache_path("plait", appauthor=False)
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise InputError(f"cache_dir must be a folder or False, found {given!r}")
    return Path(os.path.abspath(os.path.expanduser(given)))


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
