"""Shares the cores among the batches of all models, so that they keep to one budget of threads.

Nothing waits for a batch to fill: a turn takes what has arrived during the turns before it. Each
turn has a width, which is the cores that it takes, and a thread of its own to run on.
"""

from __future__ import annotations

import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from http import HTTPStatus
from operator import attrgetter

from plait.serve.limits import Limits
from plait.serve.refusals import later, log_fault, overloaded


class Pace:
    """Core-seconds for each unit of work, over the last few. Zero until it is measured."""

    _MEMORY_SECONDS = 3

    def __init__(self) -> None:
        self.value = self._seconds = self._work = 0.0

    def record(self, seconds: float, width: int, work: int) -> None:
        kept = math.exp(-seconds / self._MEMORY_SECONDS)
        self._seconds, self._work = self._seconds * kept + seconds * width, self._work * kept + work
        self.value = self._seconds / self._work if work else self.value


class Queue(ABC):
    """The requests that wait for one model. The scheduler's lock guards it."""

    def __init__(self, scheduler: Scheduler, threads: int) -> None:
        self.scheduler, self.threads, self.pace = scheduler, threads, Pace()
        self.used = 0.0  # Core-seconds. The queue that has had the fewest goes next.
        scheduler.add(self)

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def round_work(self) -> int:
        """Of one turn for each request, which is what a new one would wait for."""

    @property
    @abstractmethod
    def backlog(self) -> int: ...

    @abstractmethod
    def take(self, free: int) -> tuple[Callable[[], None], int] | None:
        """Its next turn and the width of that, unless it needs more cores than are `free`."""

    def seconds(self, work: int) -> float:
        return work * self.pace.value / self.threads


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.lock = limits, threading.Condition()
        self._queues: list[Queue] = []
        self._cores = self._free = 0
        self._now = 0.0  # What the queue of the latest turn had used.
        self._threads: list[threading.Thread] = []
        self._process, self._idle, self._is_closed = 0, 0, False

    def add(self, queue: Queue) -> None:
        """Before any request."""
        self._queues.append(queue)
        self._cores = self._free = max(self._cores, queue.threads)

    def admit(self, queue: Queue, is_long: bool) -> None:
        """Refuse a request that would wait too long. One model's load refuses none of another's."""
        with self.lock:
            if self._is_closed:
                raise later(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping")
            self._require(queue, queue.round_work, self.limits.wait_seconds)
            if is_long:
                self._require(queue, queue.backlog, self.limits.backlog_seconds)

    def wake(self, queue: Queue) -> None:
        """With the lock held, once the queue has a new request."""
        queue.used = max(queue.used, self._now)  # Idle time is not saved up.
        if self._process != os.getpid():  # A server that forks its application loses the threads.
            self._process, self._threads, self._idle = os.getpid(), [], 0
        self._summon()

    def close(self) -> None:
        """Return once all that was queued is done."""
        with self.lock:
            self._is_closed = True
            self.lock.notify_all()
        for thread in self._threads:
            thread.join()

    def _require(self, queue: Queue, work: int, limit: float) -> None:
        """While a queue does its work, each other gets as much time, if it has use for that."""
        own = queue.seconds(work)
        others = (x.seconds(x.backlog) for x in self._queues if x is not queue and len(x))
        if (seconds := own + sum(min(each, own) for each in others)) > limit:
            raise overloaded(f"{seconds:.1f} s of work are ahead of this request", seconds - limit)

    def _summon(self) -> None:
        """A thread for the next turn, if there are cores for one."""
        if not self._free or not any(map(len, self._queues)):
            return
        if self._idle:
            self.lock.notify()
        elif len(self._threads) < self._cores:
            self._threads.append(
                threading.Thread(target=self._work, name="plait-turn", daemon=True)
            )
            self._threads[-1].start()

    def _work(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self.lock:
            while True:
                queue = min(filter(len, self._queues), key=attrgetter("used"), default=None)
                if queue is not None and (taken := queue.take(self._free)):
                    break
                if self._is_closed:
                    return False
                self._idle += 1
                self.lock.wait()
                self._idle -= 1
            (turn, width), self._now = taken, queue.used
            self._free -= width
            self._summon()
        started = time.perf_counter()
        try:
            turn()
        # A turn hands its requests their errors. Whatever else fails must not end the thread.
        except Exception as error:
            log_fault(error)
        with self.lock:
            queue.used += (time.perf_counter() - started) * width
            self._free += width
        return True
