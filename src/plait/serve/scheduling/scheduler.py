"""Gives the cores to one model's batch at a time, so that all models share one budget of threads.

Nothing waits for a batch to fill: a turn takes what has arrived during the turns before it. With
worker processes there are as many lanes, and each lane has its share of the threads.
"""

from __future__ import annotations

import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from operator import attrgetter

from plait.serve.limits import Limits
from plait.serve.refusals import log_fault, overloaded


class Pace:
    """Seconds for each unit of work, over the last few seconds of it. Zero until it is measured."""

    _MEMORY_SECONDS = 3

    def __init__(self) -> None:
        self.value = self._seconds = self._work = 0.0

    def record(self, seconds: float, work: int) -> None:
        kept = math.exp(-seconds / self._MEMORY_SECONDS)
        self._seconds, self._work = self._seconds * kept + seconds, self._work * kept + work
        self.value = self._seconds / self._work if work else self.value


class Queue(ABC):
    """The requests that wait for one model. The scheduler's lock guards it."""

    def __init__(self, scheduler: Scheduler, is_in_workers: bool) -> None:
        self.scheduler, self.is_in_workers, self.pace = scheduler, is_in_workers, Pace()
        self.used = 0.0  # Seconds of the cores. The queue that has had the fewest goes next.

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def is_ready(self) -> bool: ...

    @property
    @abstractmethod
    def round_seconds(self) -> float:
        """Of one turn for each request, which is what a new one would wait."""

    @property
    @abstractmethod
    def backlog_seconds(self) -> float: ...

    @abstractmethod
    def take(self) -> Callable[[], None]:
        """Its next turn, which runs without the lock."""


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.lock = limits, threading.Condition()
        self._queues: list[Queue] = []
        self._lanes = self._free = 1
        self._now = 0.0  # What the queue of the latest turn had used.
        self._threads: list[threading.Thread] = []
        self._process, self._is_closed = 0, False

    def add(self, queue: Queue, workers: int) -> None:
        """Before any request."""
        self._queues.append(queue)
        self._lanes = self._free = max(self._lanes, workers)

    def admit(self, queue: Queue, is_long: bool) -> None:
        """Refuse a request that would wait too long. One model's load refuses none of another's."""
        limits = self.limits
        with self.lock:
            self._require(queue, "round_seconds", limits.wait_seconds)
            if is_long:
                self._require(queue, "backlog_seconds", limits.backlog_seconds)

    def wake(self, queue: Queue) -> None:
        """With the lock held, once the queue has a new request."""
        queue.used = max(queue.used, self._now)  # Idle time is not saved up.
        # Only now, since a server that forks its application would lose the threads.
        if self._process != os.getpid():
            self._process = os.getpid()
            self._threads = [
                threading.Thread(target=self._work, name="plait-lane", daemon=True)
                for _ in range(self._lanes)
            ]
            for thread in self._threads:
                thread.start()
        self.lock.notify()

    def close(self) -> None:
        """Return once all that was queued is done."""
        with self.lock:
            self._is_closed = True
            self.lock.notify_all()
        for thread in self._threads:
            thread.join()

    def _require(self, queue: Queue, measure: str, limit: float) -> None:
        """While a queue does its work, each other gets as much time, if it has use for that."""
        ahead = (getattr(queue, measure), *(x.backlog_seconds for x in self._others(queue)))
        seconds = sum(min(each, ahead[0]) for each in ahead)
        seconds /= self._lanes if queue.is_in_workers else 1
        if seconds > limit:
            raise overloaded(f"{seconds:.1f} s of work are ahead of this request", seconds - limit)

    def _others(self, queue: Queue) -> list[Queue]:
        return [each for each in self._queues if each is not queue and len(each)]

    def _width(self, queue: Queue) -> int:
        return 1 if queue.is_in_workers else self._lanes

    def _next(self) -> Queue | None:
        ready = (each for each in self._queues if each.is_ready)
        queue = min(ready, key=attrgetter("used"), default=None)
        return queue if queue is not None and self._width(queue) <= self._free else None

    def _work(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self.lock:
            while (queue := self._next()) is None:
                if self._is_closed:
                    return False
                self.lock.wait()
            turn, width, self._now = queue.take(), self._width(queue), queue.used
            self._free -= width
            if self._free:
                self.lock.notify()
        started = time.perf_counter()
        try:
            turn()
        # A turn hands its requests their errors. Whatever else fails must not end the lane.
        except Exception as error:
            log_fault(error)
        with self.lock:
            queue.used += (time.perf_counter() - started) * width
            self._free += width
        return True
