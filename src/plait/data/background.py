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
        self._work, self._room, self._arrival = (threading.Condition(self.lock) for _ in range(3))
        self._threads = self._idle = self._blocked = 0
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

    @abstractmethod
    def is_awaited(self, slot: Slot) -> bool:
        """Whether it is the one element that the stage always has room for."""

    def recruit(self) -> None:
        if self._is_stopped or not self.has_job():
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
        for condition in (self._work, self._room, self._arrival):
            condition.notify_all()

    def has_room(self) -> bool:
        return self._run.buffered + self.node.size <= self._run.ram_budget

    def reserve(self, queue: deque[Slot]) -> Slot:
        """Work that is under way counts as an element of the size that is expected."""
        queue.append(slot := Slot(self.node.size))
        self._hold(slot.size)
        return slot

    def finish(self, slot: Slot, element: Any, error: BaseException | None = None) -> None:
        """An element that is larger than expected stays with its thread until there is room."""
        size, run = 0 if error else size_of(element), self._run
        with self.lock:
            self.node.note_size(size)
            while size > slot.size and run.buffered - slot.size + size > run.ram_budget:
                if self._is_stopped or self.is_awaited(slot):
                    break
                self._blocked += 1
                self._room.wait()
                self._blocked -= 1
            if not self._is_stopped:
                self._hold(size - slot.size)
                slot.element, slot.error, slot.size, slot.is_done = element, error, size, True
                self._arrival.notify()

    def wait(self) -> None:
        """For the consumer, until another element is done. The lock is held."""
        self.recruit()
        self.release_blocked()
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
        self.release_blocked()
        self.recruit()

    def release_blocked(self) -> None:
        if self._blocked:
            self._room.notify_all()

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
