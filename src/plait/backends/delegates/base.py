"""What the backends that hand an exported cluster to another runtime have in common."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from plait.backends.delegates.export import Guard
from plait.backends.protocol import bad_input
from plait.ir import I64, Array, DType, Sizes
from plait.ops import IndexOutOfRange
from plait.support.call_context import CallContext
from plait.support.errors import BackendError, DeadlineError
from plait.support.interrupts import in_background, reraise_interrupt, shielded

_POLL_SECONDS = 0.005


def check_types(backend: str, arrays: Sequence[Array], dtypes: Sequence[DType]) -> None:
    """A runtime that is given bare memory would misread an array of another type."""
    for array, dtype in zip(arrays, dtypes, strict=True):
        if array.dtype != dtype:
            raise BackendError(f"{backend} expected a tensor of {dtype}, found {array.dtype}")


class Guards:
    """Turns an exported model's `faults` into the error that every backend gives."""

    def __init__(self, guards: Sequence[Guard], sizes: Sizes) -> None:
        self._axes = [(guard.sources, sizes(guard.size)) for guard in guards]
        self._hopeless = [g.sources for g in guards if sizes(g.count) and not sizes(g.size)]
        self._clear = self.allocate().tobytes()

    def allocate(self) -> Array:
        return np.zeros((len(self._axes), 2), I64)

    def before(self) -> None:
        """No index can be clamped to an empty axis, so such a model must not run."""
        if self._hopeless:
            cause = IndexError("every index is out of range for an axis of size 0")
            raise bad_input(self._hopeless[0], cause)

    def after(self, faults: Array) -> None:
        if faults.tobytes() == self._clear:
            return
        for (sources, size), (above, below) in zip(self._axes, faults.tolist(), strict=True):
            if above or below:
                index = size - 1 + above if above else below - size
                raise bad_input(sources, IndexOutOfRange(index, size))


class _Sentry:
    """Checks the watches of calls that are blocked in native code, on one thread for them all."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._calls: dict[Callable[[], None], CallContext] = {}
        self._lock = threading.Lock()
        self._on_duty = False

    def run(self, work: Callable[[], None], stop: Callable[[], None], context: CallContext) -> None:
        """Do `work`. If time runs out meanwhile, `stop` is called, and must make it fail."""
        context.check()
        try:
            with self._lock:
                self._calls[stop] = context
            if not self._on_duty:
                in_background(self._go_on_duty)
            work()
        except Exception as error:
            reraise_interrupt(error)
            context.check()
            raise
        finally:
            with self._lock:
                self._calls.pop(stop, None)

    def _go_on_duty(self) -> None:
        with self._lock:
            if not self._on_duty:
                threading.Thread(target=self._patrol, name="plait-sentry", daemon=True).start()
                self._on_duty = True

    def _patrol(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            # Holding the lock keeps a `stop` from coming after its call has returned.
            with self._lock:
                if not self._calls:
                    self._on_duty = False
                    return
                for stop, context in self._calls.items():
                    try:
                        context.check()
                    except DeadlineError:
                        stop()


run_watched = _Sentry().run


def run_interruptibly(
    work: Callable[[], None], stop: Callable[[], None], context: CallContext
) -> None:
    """Like `run_watched`, but Ctrl-C stops it too. On the main thread that costs another thread."""
    shielded(partial(run_watched, work, stop, context), stop)
