"""Shares jobs among threads, where `ThreadPoolExecutor` would fail while Python exits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import length_hint
from threading import Lock, Thread
from typing import Generic, TypeVar

from plait.support.interrupts import shielded

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """After an error or an interrupt, the jobs that have begun are finished and no others begin.

    Items are drawn one at a time, so a generator makes the next while the first are worked on.
    """
    jobs = _Jobs(function, items, min(threads, length_hint(items, threads)))
    shielded(jobs.run, jobs.stop)
    if jobs.errors:
        try:
            raise jobs.errors[min(jobs.errors)]
        finally:
            jobs.errors.clear()  # Their tracebacks refer to it.
    return [jobs.results[number] for number in range(len(jobs.results))]


class _Jobs(Generic[Item, Result]):
    def __init__(
        self, function: Callable[[Item], Result], items: Iterable[Item], threads: int
    ) -> None:
        self._function, self._pending, self._threads = function, enumerate(items), threads
        self._drawing, self._is_stopped = Lock(), False
        self._helpers: list[Thread] = []
        self.results: dict[int, Result] = {}
        self.errors: dict[float, BaseException] = {}

    def run(self) -> None:
        self._work()
        for helper in self._helpers:
            helper.join()

    def stop(self) -> None:
        self._is_stopped = True

    def _work(self) -> None:
        job = None
        try:
            while job := self._draw():
                self.results[job[0]] = self._function(job[1])
                job = None
        except BaseException as error:
            self.errors[job[0] if job else math.inf] = error
            self.stop()

    def _draw(self) -> tuple[int, Item] | None:
        """Each job that is drawn starts a helper for the next, so a few jobs start few threads."""
        with self._drawing:
            job = None if self._is_stopped else next(self._pending, None)
            if job and len(self._helpers) + 1 < self._threads:
                with suppress(RuntimeError):  # If no more can start, fewer do the work.
                    (helper := Thread(target=self._work, name="plait-map")).start()
                    self._helpers.append(helper)
            return job
