"""Work that the calling thread shares with helper threads, and that the first error cancels."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from typing import Protocol

from plait.allowance import MAX_THREADS
from plait.backends.watch import Watch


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


class Crew:
    """The calling thread, and the helpers that it invites while tasks are left waiting.

    The caller could do all the work itself, so a helper that is busy or late stalls nobody.
    """

    def __init__(self, agenda: Agenda, helpers: int, watch: Watch) -> None:
        self._agenda, self._uninvited, self._running = agenda, helpers, 0
        self._errors: list[BaseException] = []
        self._watch = watch.or_when(lambda: bool(self._errors))
        self._changed = threading.Condition()

    def lead(self, run: Callable[[int, Watch], None]) -> None:
        """Returns or raises only once no task is running, since the caller then reuses memory."""
        while True:
            try:
                self._work(run)
                with self._changed:
                    self._changed.wait_for(lambda: self._has_work() or not self._running)
                    if not self._has_work():
                        break
            except KeyboardInterrupt as interrupt:
                self._errors.append(interrupt)
        if self._errors:
            raise self._errors[0]

    def _has_work(self) -> bool:
        return bool(self._agenda.ready) and not self._errors

    def _help(self, run: Callable[[int, Watch], None]) -> None:
        self._work(run)
        with self._changed:
            self._uninvited += 1

    def _work(self, run: Callable[[int, Watch], None]) -> None:
        while True:
            number = None
            try:
                with self._changed:
                    if not self._has_work():
                        return
                    number = self._agenda.take()
                    self._running += 1
                    self._invite(run)
                run(number, self._watch)
            except BaseException as error:
                self._errors.append(error)  # The first cancels the rest.
            finally:
                if number is not None:
                    with self._changed:
                        self._running -= 1
                        self._agenda.finish(number)
                        self._changed.notify()

    def _invite(self, run: Callable[[int, Watch], None]) -> None:
        if self._agenda.ready and self._uninvited:
            self._uninvited -= 1
            with suppress(RuntimeError):  # No thread can start, as while Python exits.
                helper_threads().submit(copy_context().run, self._help, run)


@cache
def helper_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "plait")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=helper_threads.cache_clear)
