"""Work that the calling thread shares with helper threads, and that the first error cancels."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sized
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Protocol

from plait.support.call_context import CallContext
from plait.support.interrupts import Alarm, in_background, reraise_interrupt
from plait.support.resources import MAX_THREADS


class Agenda(Protocol):
    """Numbered tasks. Finishing one may make others ready."""

    @property
    def ready(self) -> Sized: ...

    def take(self) -> int: ...

    def finish(self, number: int) -> None: ...


class Independent:
    """An agenda on which nothing waits."""

    def __init__(self, numbers: range) -> None:
        self.ready = numbers

    def take(self) -> int:
        number, self.ready = self.ready[0], self.ready[1:]
        return number

    def finish(self, number: int) -> None:
        pass


class TaskGroup:
    """The calling thread, and the helpers that it invites while tasks are left waiting.

    The caller could do all the work itself, so a helper that is busy or late stalls nobody. Only
    helpers count themselves in and out, so no interrupt of the caller can leave a count wrong.
    """

    def __init__(self, agenda: Agenda, helpers: int, context: CallContext) -> None:
        self._agenda, self._uninvited, self._busy_helpers = agenda, helpers, 0
        errors: list[BaseException] = []  # The first cancels the rest.
        self._errors, self._context = errors, context.or_when(lambda: bool(errors))
        self._lock, self._progress = threading.Lock(), Alarm()

    def lead(self, run: Callable[[int, CallContext], None]) -> None:
        """Returns or raises once no task is running, unless that last wait is interrupted.

        Helpers then stop alone, which is safe since no memory is reused after an error.
        """
        try:
            self._lead(run)
        except BaseException as error:
            self._errors.append(error)
            self._wait_for_helpers()
            if not isinstance(error, Exception):
                raise
            reraise_interrupt(error)
        if self._errors:
            raise self._errors[0]

    def _lead(self, run: Callable[[int, CallContext], None]) -> None:
        while True:
            with self._lock:
                number = self._take(run)
                if number is None and not self._busy_helpers:
                    return
            if number is None:
                self._progress.wait()
                continue
            run(number, self._context)
            with self._lock:
                self._agenda.finish(number)

    def _wait_for_helpers(self) -> None:
        while True:
            with self._lock:
                if not self._busy_helpers:
                    return
            self._progress.wait()

    def _help(self, run: Callable[[int, CallContext], None]) -> None:
        while True:
            with self._lock:
                if (number := self._take(run)) is None:
                    self._uninvited += 1
                    return
                self._busy_helpers += 1
            try:
                run(number, self._context)
            except BaseException as error:
                self._errors.append(error)
            with self._lock:
                self._busy_helpers -= 1
                self._agenda.finish(number)
            self._progress.ring()

    def _take(self, run: Callable[[int, CallContext], None]) -> int | None:
        """The next task, and a helper for the one after it. The lock is held."""
        if self._errors or not self._agenda.ready:
            return None
        number = self._agenda.take()
        if self._agenda.ready and self._uninvited:
            self._uninvited -= 1
            _helpers.submit(partial(copy_context().run, self._help, run))
        return number


class _Helpers:
    """The process's helper threads. One is always spare, so a caller only adds to a queue."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock, self._threads, self._spare = threading.Lock(), 0, 0

    def submit(self, job: Callable[[], None]) -> None:
        """It is dropped if no thread can start, as while Python exits."""
        if not self._threads:
            try:
                in_background(self._keep_one_spare)
            except RuntimeError as error:
                reraise_interrupt(error)
                return
        self._jobs.put(job)

    def _keep_one_spare(self) -> None:
        with self._lock, suppress(RuntimeError):
            if not self._spare and self._threads < MAX_THREADS:
                threading.Thread(target=self._serve, name="plait-helper", daemon=True).start()
                self._threads += 1
                self._spare += 1

    def _serve(self) -> None:
        while True:
            job = self._jobs.get()
            with self._lock:
                self._spare -= 1
            if not self._spare:
                self._keep_one_spare()
            job()
            del job
            with self._lock:
                self._spare += 1


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.reset)
