"""The threads of an asynchronous stage, and the buffer that they fill within the RAM budget."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Self

from plait.data.node import discount
from plait.data.stage import StageContext, State, Stopped
from plait.support.interrupts import Alarm


@dataclass(slots=True, eq=False)
class Slot:
    """The place of one element in a queue, from when its work begins."""

    size: float
    is_done: bool = False
    element: Any = None
    state: State = None
    error: BaseException | None = None  # `StopIteration` is the end.


class StageThreads(ABC):
    """Threads start as work for them turns up, and leave when the tuner wants fewer.

    An interrupt of the consumer may leave any count here wrong. It also ends the iteration, and
    `stop` relies on none of them.
    """

    def __init__(self, scope: StageContext) -> None:
        self._run, self.node, self.lock = scope.run, scope.node, scope.run.lock
        self._wake_ups: SimpleQueue[None] = SimpleQueue()  # Each is for one idle thread.
        self._arrival = Alarm()
        self._threads = self._idle = self._under_way = 0
        self._held = self._reserved = 0.0  # In all its slots, and in those that are under way.
        self._is_stopped = False
        self._failure: RuntimeError | None = None

    def __enter__(self) -> Self:
        with self.lock:
            self._is_stopped = self._run.is_closed
            self._run.backgrounds.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.stop()

    @abstractmethod
    def has_job(self) -> bool: ...

    @abstractmethod
    def claim(self) -> Callable[[], None]:
        """The next job, which is run without the lock."""

    def recruit(self) -> None:
        # A thread too many is woken as well. It leaves, and wakes the next.
        if self._is_stopped or not (self._threads > self.node.threads or self.has_job()):
            return
        if self._idle:
            self._idle -= 1
            self._wake_ups.put(None)
        elif self._threads < self.node.threads and not self._failure:
            self._threads += 1
            thread = threading.Thread(target=self._serve, name="plait-data", daemon=True)
            self._run.start(thread, self._fail)

    def stop(self) -> None:
        self._is_stopped = True
        self._wake_ups.put(None)  # Each thread passes it on.
        self._arrival.ring()
        self._run.backgrounds.discard(self)
        self._hold(-self._held)

    def has_room(self) -> bool:
        """Calls that began before the elements grew are expected to give large ones too."""
        expected = self.node.expected_size
        growth = max(self._under_way * expected - self._reserved, 0)
        return self._run.buffered + growth + expected <= self._run.ram_budget

    def reserve(self, queue: deque[Slot]) -> Slot:
        """Work that is under way counts as an element of a recent size."""
        queue.append(slot := Slot(self.node.footprint))
        self._hold(slot.size)
        self._under_way += 1
        self._reserved += slot.size
        return slot

    def finish(
        self, slot: Slot, element: Any, size: int = 0, error: BaseException | None = None
    ) -> None:
        with self.lock:
            self.node.note_size(size)
            self._under_way -= 1
            self._reserved -= slot.size
            if not self._is_stopped:
                self._hold(size - slot.size)
                slot.element, slot.error, slot.size, slot.is_done = element, error, size, True
        self._arrival.ring()

    def wait(self) -> None:
        """For the consumer, until another element may be done. The lock is not held."""
        start = perf_counter()
        self._arrival.wait()
        discount(perf_counter() - start)
        if self._is_stopped:
            raise Stopped
        if self._failure:
            raise self._failure

    def release(self, slot: Slot) -> None:
        """The consumer has taken it from its queue. The lock is held."""
        if self._is_stopped:
            raise Stopped
        self._hold(-slot.size)
        self.recruit()

    def _hold(self, size: float) -> None:
        self._held += size
        self._run.hold(size)

    def _fail(self, error: RuntimeError) -> None:
        self._failure = error

    def _serve(self) -> None:
        while job := self._next_job():
            job()
            del job  # It would keep its element alive, outside the budget, while this thread idles.

    def _next_job(self) -> Callable[[], None] | None:
        while True:
            with self.lock:
                if self._is_stopped:
                    self._wake_ups.put(None)
                    return None
                if self._threads > self.node.threads:
                    self._threads -= 1
                    self.recruit()
                    self._arrival.ring()  # With no thread left, the consumer does the work.
                    return None
                if self.has_job():
                    return self.claim()
                self._idle += 1
            self._wake_ups.get()
