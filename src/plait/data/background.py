"""The threads of an asynchronous stage, and the buffer that they fill within the RAM budget."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

from plait.data.elements import size_of
from plait.data.node import discount
from plait.data.stage import Scope, State, Stopped


class Slot:
    """The place of one element in a queue, from when its work begins."""

    __slots__ = "element", "error", "is_done", "size", "state"

    def __init__(self, size: float) -> None:
        self.size, self.is_done = size, False
        self.element: Any = None
        self.state: State = None
        self.error: BaseException | None = None  # `StopIteration` is the end.


class Crew(ABC):
    """Threads start as work for them turns up, and leave when the tuner wants fewer."""

    def __init__(self, scope: Scope) -> None:
        self._run, self.node, self.lock = scope.run, scope.node, scope.run.lock
        self._work, self._arrival = threading.Condition(self.lock), threading.Condition(self.lock)
        self._threads = self._idle = 0
        self._held = 0.0
        self._is_stopped = False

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
            self._work.notify()
        elif self._threads < self.node.threads:
            thread = threading.Thread(target=self._serve, name="plait-data", daemon=True)
            thread.start()
            self._threads += 1
            self._run.threads.add(thread)

    def stop(self) -> None:
        self._is_stopped = True
        self._run.backgrounds.discard(self)
        self._hold(-self._held)
        self._work.notify_all()
        self._arrival.notify_all()

    def has_room(self) -> bool:
        return self._run.buffered + self.node.footprint <= self._run.ram_budget

    def reserve(self, queue: deque[Slot]) -> Slot:
        """Work that is under way counts as an element of the size that is expected."""
        queue.append(slot := Slot(self.node.footprint))
        self._hold(slot.size)
        return slot

    def finish(self, slot: Slot, element: Any, error: BaseException | None = None) -> None:
        size = 0 if error else size_of(element)
        with self.lock:
            self.node.note_size(size)
            if not self._is_stopped:
                self._hold(size - slot.size)
                slot.element, slot.error, slot.size, slot.is_done = element, error, size, True
                self._arrival.notify()

    def wait(self) -> None:
        """For the consumer, until another element is done. The lock is held."""
        self.recruit()
        start = perf_counter()
        if not self._is_stopped:
            self._arrival.wait()
        discount(perf_counter() - start)
        if self._is_stopped:
            raise Stopped

    def release(self, slot: Slot) -> None:
        """The consumer has taken it from its queue. The lock is held."""
        if self._is_stopped:
            raise Stopped
        self._hold(-slot.size)
        self.recruit()

    def _hold(self, size: float) -> None:
        self._held += size
        self._run.hold(size)

    def _serve(self) -> None:
        while job := self._next_job():
            job()
        self._run.threads.discard(threading.current_thread())

    def _next_job(self) -> Callable[[], None] | None:
        with self.lock:
            while not self._is_stopped and self._threads <= self.node.threads:
                if self.has_job():
                    return self.claim()
                self._idle += 1
                self._work.wait()
            self._threads -= 1
            self.recruit()
            self._arrival.notify()  # With no thread left, the consumer does the work.
            return None
