"""The options of `plait.load`, checked once."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from plait.errors import InputError
from plait.hardware import memory_bytes

MAX_THREADS = 256
PLACEMENTS = ("priority", "measured")
EXECUTORS = ("linear", "dataflow", "parallel")
PRECISIONS = ("f32", "bf16", "f16")

_granted_threads: int | None = None

_MEMORY_V2 = "memory.max", "memory.current", "inactive_file"
_MEMORY_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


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
    precision: str = "f32"  # Which leaves the model's own types as they are.
    signature: str | None = None
    workers: int = 0
    cache_dir: Path | None = None  # None keeps nothing on disk.
    # Whether to work on the threads of the host's OpenMP runtime, which would spin against others.
    on_openmp: bool = False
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
        chosen = self.automatic | {"threads"} if _granted_threads else self.automatic
        return replace(self, **{name: getattr(here, name) for name in chosen})

    @property
    def compiled_in(self) -> object:
        """Those that a program depends on. It reads the others at each call."""
        axes = self.batch_axes
        choices = self.backends, self.strict, self.placement, self.executor
        return (
            (*choices, self.precision, self.signature, self.on_openmp),
            sorted(self.pin.items()),
            sorted(axes.items()) if isinstance(axes, Mapping) else axes,
        )

    def __post_init__(self) -> None:
        object.__setattr__(self, "backends", names_in(self.backends, "backends"))
        if not self.backends:
            raise InputError("backends is empty: name at least one, such as ['cpu']")
        if not isinstance(self.strict, bool):
            raise InputError(f"strict must be True or False, found {self.strict!r}")
        object.__setattr__(self, "threads", whole("threads", self.threads, 1, MAX_THREADS))
        object.__setattr__(self, "workers", whole("workers", self.workers, 0, MAX_THREADS))
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", whole("batch_size", self.batch_size))
        if self.batch_axes is not None:
            object.__setattr__(self, "batch_axes", _checked_axes(self.batch_axes))
        if self.placement not in PLACEMENTS:
            raise InputError(f"placement must be one of {PLACEMENTS}, found {self.placement!r}")
        if self.executor is not None and self.executor not in EXECUTORS:
            raise InputError(f"executor must be one of {EXECUTORS}, found {self.executor!r}")
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be one of {PRECISIONS}, found {self.precision!r}")
        if not isinstance(self.signature, str | None):
            raise InputError(f"signature must be a name, found {self.signature!r}")
        pin = {} if self.pin is None else self.pin
        pairs = pin.items() if isinstance(pin, Mapping) else [(None,)]
        if not all(isinstance(name, str) for pair in pairs for name in pair):
            raise InputError(
                f"pin must be a dict from node names or op types to backends, found {self.pin!r}"
            )
        object.__setattr__(self, "pin", dict(pin))


def names_in(given: Iterable[str], option: str) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = tuple(given) if several else (given,)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} must be a name or a list of names, found {given!r}")
    return tuple(map(str, names))


def whole(name: str, value: Any, least: float = 1, most: float = math.inf) -> int:
    """As one of Python's integers, since NumPy's would wrap."""
    if not _is_whole(value) or not least <= int(value) <= most:
        limits = f" from {least} to {most}" if most < math.inf else f" of at least {least}"
        raise InputError(
            f"{name} must be a whole number{limits * (least > -math.inf)}, found {value!r}"
        )
    return int(value)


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


def grant_threads(count: int) -> None:
    """Keep to a share of the cores that a scheduler has given this process, but does not enforce.

    It also overrules the `threads` of a model that arrives from another process.
    """
    global _granted_threads
    _granted_threads = min(count, MAX_THREADS)


def allowed_threads() -> int:
    """The threads granted, or as many as the affinity mask and the cgroup quota can keep busy."""
    if _granted_threads:
        return _granted_threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS, *cgroup_quotas())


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


def cgroup_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota, in whole cores, of this process's cgroup and of each one above it."""
    for folder in _cgroups(root):
        older = " ".join(_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period"))
        match (_read(folder / "cpu.max") or older).split():
            case [quota, period] if quota.isdigit() and period.isdigit() and int(period):
                yield max(math.ceil(int(quota) / int(period)), 1)


def _cgroups(root: Path) -> Iterator[Path]:
    """In version 1, each set of controllers has a tree of its own."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or {"cpu", "memory"}.intersection(controllers.split(",")):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / g for g in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
