"""A running pipeline. No thread refers to the iterator, so dropping it stops them all."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from plait.allowance import available_memory
from plait.data import checkpoint
from plait.data.node import Node
from plait.data.settings import Settings
from plait.data.stage import Run, Scope, Stage, State, Stopped
from plait.data.stats import Stats, stats_of
from plait.data.tuning.tuner import Tuner
from plait.errors import PlaitError

# How long closing waits for calls of the user's functions, which nothing can interrupt.
_PARTING_SECONDS = 0.5


class DatasetIterator:
    """Made by `iter(dataset)`. It is also a context manager."""

    def __init__(self, stage: Stage, settings: Settings) -> None:
        self._stage, self._settings = stage, settings
        self._taking = threading.RLock()
        self._open(int.from_bytes(os.urandom(6)), None)

    def _open(self, seed: int, state: State) -> None:
        self._run = run = Run(seed, self._settings.ram_budget or available_memory() / 2)
        self._root, self._consumer = run.node(self._stage), Node("consumer", None, run.alarm.set)
        self._state, self._items = state, Scope(run, self._stage, self._root).open(state)
        self._tuner = Tuner(run, self._root, self._consumer, self._settings)
        self._left_at: tuple[float, float, int] | None = None
        self._owner, self._failure = os.getpid(), ""
        self._close = weakref.finalize(self, _shut_down, run, self._tuner, self._owner)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if os.getpid() != self._owner:
            raise PlaitError("an iterator does not survive a fork: make one in the new process")
        with self._taking:
            if self._failure:
                raise PlaitError(
                    f"the iteration ended with {self._failure}: go on from a checkpoint"
                )
            if self._left_at:
                consumer = self._consumer
                consumer.made += 1
                consumer.wall += time.perf_counter() - self._left_at[0]
                if self._left_at[2] == threading.get_ident():
                    consumer.cpu += time.thread_time() - self._left_at[1]
            elif not self._run.is_closed:
                self._tuner.start()
            try:
                element, self._state = next(self._items)
            except BaseException as error:
                self.close()
                if isinstance(error, Stopped):
                    raise StopIteration from None
                if not isinstance(error, StopIteration):
                    self._failure = type(error).__name__  # More calls must not look like the end.
                raise
            self._left_at = time.perf_counter(), time.thread_time(), threading.get_ident()
            return element

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint, just after the last element that was returned. It is plain JSON."""
        return checkpoint.saved(self._stage, self._run.seed, self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint of the same pipeline. Its parallelism may have been another."""
        restored = checkpoint.restored(self._stage, state)
        self.close()
        with self._taking:
            self._open(*restored)

    def stats(self) -> Stats:
        """Each stage's cost and settings, and the bottleneck."""
        return stats_of(self._run, self._root, self._consumer)

    def close(self) -> None:
        """Stop every thread and process. `state_dict` and `stats` still work."""
        self._close()
        with suppress(ValueError):  # Another thread is inside, and is about to leave.
            self._items.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _shut_down(run: Run, tuner: Tuner, owner: int) -> None:
    if os.getpid() != owner:
        return
    with run.lock:
        run.is_closed = True
        for background in list(run.backgrounds):
            background.stop()
    tuner.is_dismissed.set()
    run.alarm.set()
    for resource in list(run.resources.values()):
        resource.close()
    run.resources.clear()
    deadline = time.monotonic() + _PARTING_SECONDS
    for thread in (tuner, *run.threads.copy()):
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
