"""A running pipeline. No thread refers to the iterator, so dropping it stops them all."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from plait.data import checkpoint
from plait.data.node import StageNode
from plait.data.settings import Settings
from plait.data.stage import Item, Run, Stage, StageContext, State, Stopped, close_items, position
from plait.data.stats import Stats, stats_of
from plait.data.tuning.tuner import Tuner
from plait.support.errors import PlaitError
from plait.support.interrupts import Finalizer, shielded
from plait.support.resources import available_memory

# How long closing waits for calls of the user's functions, which nothing can interrupt.
_PARTING_SECONDS = 0.5


class _Iteration:
    """All that a checkpoint replaces, so that loading one is a single assignment."""

    def __init__(self, stage: Stage, settings: Settings, seed: int, state: State) -> None:
        self.run = run = Run(seed, settings.ram_budget or available_memory() / 2)
        self.root, self.consumer = run.node(stage), StageNode("consumer", None, run.alarm.ring)
        self.tuner = Tuner(run, self.root, self.consumer, settings)
        self.state, self.given = state, float(position(state))
        self.taking, self.owner, self.failure = threading.RLock(), os.getpid(), ""
        shut_down = partial(_shut_down, run, self.tuner, self.owner)
        self.finalizer = Finalizer(self, shut_down, 2 * _PARTING_SECONDS)
        self._items = StageContext(run, stage, self.root).open(state)
        self._left_at: tuple[float, float, int] | None = None

    def take(self) -> Item:
        if self.failure:
            raise PlaitError(f"the iteration ended with {self.failure}: go on from a checkpoint")
        if self._left_at:
            consumer = self.consumer
            consumer.made += 1
            consumer.wall += time.perf_counter() - self._left_at[0]
            if self._left_at[2] == threading.get_ident():
                consumer.cpu += time.thread_time() - self._left_at[1]
        elif not self.run.is_closed:
            self.run.start(self.tuner, self.tuner.give_up)
        item = next(self._items)
        self._left_at = time.perf_counter(), time.thread_time(), threading.get_ident()
        return item

    def close(self) -> None:
        self.run.is_closed = True  # At once, since the finalizer may have to wait for the lock.
        self.finalizer()
        close_items(self._items)


class DatasetIterator:
    """Made by `iter(dataset)`. It is also a context manager."""

    def __init__(self, stage: Stage, settings: Settings) -> None:
        self._stage, self._settings = stage, settings
        self._iteration = self._begin(int.from_bytes(os.urandom(6)), None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        iteration, state = self._iteration, None
        if os.getpid() != iteration.owner:
            raise PlaitError("an iterator does not survive a fork: make one in the new process")
        try:
            with iteration.taking:
                before = iteration.state
                element, state = iteration.take()
            # Nothing from here on is a call, so no signal handler runs between the checkpoint's
            # moving and the element's return. Another thread may have moved it further already.
            if state[0] > iteration.given:
                iteration.state, iteration.given = state, state[0]
            return element
        except (StopIteration, Stopped):
            iteration.close()
            raise StopIteration from None
        except BaseException as error:
            if state:  # The element is dropped, so no other thread may move past it.
                iteration.state, iteration.given = before, math.inf
            # More calls must not look like the end.
            iteration.failure = iteration.failure or error.__class__.__name__
            iteration.close()
            raise

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint, just after the last element that was returned. It is plain JSON."""
        iteration = self._iteration
        return checkpoint.saved(self._stage, iteration.run.seed, iteration.state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint of the same pipeline. Its parallelism may have been another."""
        restored = self._begin(*checkpoint.restored(self._stage, state))
        ended, self._iteration = self._iteration, restored
        ended.close()

    def stats(self) -> Stats:
        """Each stage's cost and settings, and the bottleneck."""
        iteration = self._iteration
        return stats_of(iteration.run, iteration.root, iteration.consumer)

    def close(self) -> None:
        """Stop every thread and process. `state_dict` and `stats` still work."""
        self._iteration.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, seed: int, state: State) -> _Iteration:
        """Shielded, since reading the system's files would swallow a handler's `TimeoutError`."""
        return shielded(partial(_Iteration, self._stage, self._settings, seed, state))


def _shut_down(run: Run, tuner: Tuner, owner: int) -> None:
    if os.getpid() != owner:
        return
    with run.lock:
        run.is_closed = True
        for background in list(run.backgrounds):
            background.stop()
    tuner.is_dismissed.set()
    run.alarm.ring()
    for resource in list(run.resources.values()):
        resource.close()
    run.resources.clear()
    deadline = time.monotonic() + _PARTING_SECONDS
    for thread in run.threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
    run.threads = []
