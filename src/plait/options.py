"""The options of `plait.load`, checked once."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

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
    batch_size: int | None = None
    batch_axes: int | Mapping[str, int | None] | None = None
    workers: int = 0
    cache_dir: Path | None = None  # None keeps nothing on disk.
    # Those whose values this machine has chosen.
    automatic: frozenset[str] = field(default=frozenset(), compare=False)

    @staticmethod
    def of(*, threads: int | None = None, cache_dir: object = None, **others: Any) -> Options:
        """With `threads` and `cache_dir` as `plait.load` takes them."""
        automatic = {
            "threads": threads is None,
            "cache_dir": cache_dir is None or cache_dir is True,
        }
        return Options(
            threads=allowed_threads() if threads is None else threads,
            cache_dir=cache_folder(cache_dir),
            automatic=frozenset(filter(automatic.get, automatic)),
            **others,
        )

    def afresh(self) -> Options:
        """With this process's own choices."""
        here = Options.of()
        return replace(self, **{name: getattr(here, name) for name in self.automatic})

    @property
    def compiled_in(self) -> object:
        """Those that a program depends on. It reads the others at each call."""
        axes = self.batch_axes
        choices = self.backends, self.strict, self.placement, self.executor
        return (
            choices,
            sorted(self.pin.items()),
            sorted(axes.items()) if isinstance(axes, Mapping) else axes,
        )

    def __post_init__(self) -> None:
        if not self.backends:
            raise InputError("backends is empty: name at least one, such as ['cpu']")
        if not isinstance(self.strict, bool):
            raise InputError(f"strict must be True or False, found {self.strict!r}")
        self._check_count("threads", 1, MAX_THREADS)
        self._check_count("workers", 0, MAX_THREADS)
        if self.batch_size is not None:
            self._check_count("batch_size", 1, sys.maxsize)
        if self.batch_axes is not None:
            object.__setattr__(self, "batch_axes", _checked_axes(self.batch_axes))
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

    def _check_count(self, name: str, least: int, most: int) -> None:
        count = getattr(self, name)
        if not _is_whole(count) or not least <= count <= most:
            limits = f"from {least} to {most}" if most < sys.maxsize else f"of at least {least}"
            raise InputError(f"{name} must be a whole number {limits}, found {count!r}")
        object.__setattr__(self, name, int(count))  # NumPy's integers would wrap.


def _is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def _checked_axes(given: Any) -> int | dict[str, int | None]:
    if _is_whole(given):
        return int(given)
    pairs = given.items() if isinstance(given, Mapping) else [(None, None)]
    if not all(isinstance(name, str) and (axis is None or _is_whole(axis)) for name, axis in pairs):
        raise InputError(
            "batch_axes must be an axis, or a dict from the names of inputs and outputs to axes "
            f"or None, found {given!r}"
        )
    return {name: axis if axis is None else int(axis) for name, axis in given.items()}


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
