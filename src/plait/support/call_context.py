"""What goes along with a call: when it must stop, and where to report if it is being profiled."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any, cast

from plait.support.errors import DeadlineError

_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class KernelRun:
    """All of one kernel's runs within one run of its cluster."""

    name: str
    sources: tuple[Any, ...]  # The model's nodes.
    flops: int  # In each run, as are the bytes.
    bytes: int
    runs: int
    start: float  # Of the first run, on the clock `time.perf_counter`.
    seconds: float


@dataclass
class Probe:
    """What a backend may tell of one run of a cluster. Every part is optional."""

    wants_kernels: bool = True  # Timing each one costs a little.
    was_planned: bool = True  # Whether its sizes had been met before.
    looked_up_at: float | None = None
    set_up_at: float | None = None
    kernels: Iterable[KernelRun] = ()  # Read once the run has been timed.
    arena_bytes: int = 0
    live_bytes: int = 0  # The most of the arena that is in use at any moment.

    def set_up(self) -> None:
        """The tensors are in place, and the work starts now."""
        self.set_up_at = time.perf_counter()


class _Turn:
    """Enters and leaves in C code, as a lock does, so that no interrupt leaves the lock held."""

    __slots__ = "__enter__", "__exit__"

    def __init__(self, lock: threading.Lock, next_wait: Callable[[], float]) -> None:
        waits = chain([0.0], iter(next_wait, None))
        self.__enter__ = partial(any, map(lock.acquire, repeat(True), waits))
        self.__exit__ = lock.__exit__


class CallContext:
    """Whatever may run for long calls `check` every so often."""

    probe: Probe | None = None

    def __init__(
        self, timeout: float | None = None, cancelled: Callable[[], bool] | None = None
    ) -> None:
        self.has_timeout = timeout is not None
        self.is_armed = self.has_timeout or cancelled is not None
        self._timeout = timeout
        self._cancelled = cancelled
        self._start = time.perf_counter()  # On Windows, `monotonic` may move in steps of 16 ms.

    def check(self) -> None:
        if self.has_timeout and self.has_run_out:
            raise DeadlineError(f"the call did not finish within its timeout of {self._timeout} s")
        if self._cancelled and self._cancelled():
            raise DeadlineError("the call was cancelled")

    @property
    def has_run_out(self) -> bool:
        return self._timeout is not None and time.perf_counter() - self._start >= self._timeout

    def turn(self, lock: threading.Lock) -> AbstractContextManager[object]:
        """Holds the lock. The wait for it counts towards the timeout."""
        if not self.is_armed:
            return lock
        return cast("AbstractContextManager[object]", _Turn(lock, self._next_wait))

    def _next_wait(self) -> float:
        self.check()
        return _POLL_SECONDS

    def renewed(self) -> CallContext:
        """The same context, with its whole timeout ahead of it."""
        context = copy(self)
        context._start = time.perf_counter()
        return context

    def or_when(self, cancelled: Callable[[], bool]) -> CallContext:
        """The same context, with one more reason to stop."""
        context, before = copy(self), self._cancelled
        context.is_armed = True
        context._cancelled = (lambda: cancelled() or before()) if before else cancelled
        return context

    def probed(self, probe: Probe) -> CallContext:
        context = copy(self)
        context.probe = probe
        return context


UNLIMITED = CallContext()
