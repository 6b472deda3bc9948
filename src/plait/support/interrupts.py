"""What makes threads, locks and processes safe from Ctrl-C and other signal handlers' exceptions.

A handler runs on the main thread only: when a function starts, when a loop goes round, after a call
of C code, and inside a blocking wait. So code that the main thread may run keeps to these rules:

- It holds a lock only by `with`, on a `Lock` or an `RLock` itself, whose entry and exit are C code.
  `Condition`, `Event`, `Semaphore`, futures, `Thread.start`, `Popen` and any context manager that
  is written in Python can be left half way.
- A loop inside that `with` is a function of its own, since some releases of Python leave a loop's
  jump outside the block.
- Steps that must happen together are `shielded`, which runs them on another thread.
- A second interrupt may cut any clean-up short, so the part that matters comes first, and is an
  assignment or a single call of C code.
- A wait times out every `POLL_SECONDS`, since a signal that comes just before it does not end it.
- An `except` that would hide or wrap an error starts with `reraise_interrupt`.
"""

from __future__ import annotations

import math
import signal
import sys
import threading
import time
import weakref
from _thread import start_new_thread
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from itertools import pairwise
from traceback import walk_tb
from types import FrameType
from typing import Any, Generic, TypeVar

POLL_SECONDS = 0.02

T = TypeVar("T")


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def reraise_interrupt(error: BaseException) -> None:
    """Raise the error, or its cause, if that came from a signal handler. It may be of any type."""
    if on_main_thread():
        for each in filter(None, (error, error.__cause__)):
            frames = [frame for frame, _ in walk_tb(each.__traceback__)]
            if any(_is_handler(*pair) for pair in pairwise(frames)):
                raise each


def _is_handler(interrupted: FrameType, frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts. One that has deleted it is looked up."""
    for value in list(frame.f_locals.values()):
        if any(item is interrupted for item in (value if type(value) is tuple else [value])):
            return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


class Alarm:
    """An event that one wait consumes."""

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        try:
            if self._silence.locked():
                self._silence.release()
        except RuntimeError as error:  # Another thread has just rung it.
            reraise_interrupt(error)

    def wait(self, seconds: float = POLL_SECONDS) -> bool:
        return self._silence.acquire(timeout=seconds)


class _Job(Generic[T]):
    """Work that is done once, on a thread of its own."""

    result: T
    error: BaseException | None = None

    def __init__(self, work: Callable[[], T]) -> None:
        self._undone, self._context = [work], copy_context()
        self._threads: list[int] = []
        self._ending, self._has_ended = Alarm(), False
        # This is C code throughout, and a second call does nothing. Its argument is ignored.
        self.start: Callable[[Any], object] = partial(
            next, map(self._threads.append, map(start_new_thread, [self._launch], [()]))
        )

    def begin(self) -> None:
        if not sys.is_finalizing():
            try:
                self.start(None)
            except RuntimeError as error:
                reraise_interrupt(error)
            self.start(None)  # Now exhausted, it lets go of the cycle through `_launch`.

    def finish(self, patience: float = math.inf) -> None:
        """Where no thread can start, as while Python exits, the work is done on this one."""
        self.begin()
        if not self._threads:
            self._run()
        deadline = time.monotonic() + patience
        while not self._has_ended and time.monotonic() < deadline:
            self._ending.wait()

    def reraise(self) -> None:
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # Its traceback refers to the job.

    def _launch(self) -> None:
        """`threading` would list a bare thread for ever, once that had asked for its identity."""
        try:
            threading.Thread(target=self._run, name="plait-shield", daemon=True).start()
        except RuntimeError:
            self._run()

    def _run(self) -> None:
        try:
            work = self._undone.pop()
        except IndexError:
            return
        try:
            self.result = self._context.run(work)
        except BaseException as error:
            self.error = error
        del work
        self._has_ended = True
        self._ending.ring()


def shielded(work: Callable[[], T], stop: Callable[[], object] | None = None) -> T:
    """Do the work whole or not at all. It must need no lock that the caller holds.

    An interrupt calls `stop`, which may hurry the work, and is raised once that has ended. A second
    interrupt is raised at once, and the work ends alone.
    """
    if not on_main_thread():
        return work()
    job = _Job(work)
    try:
        job.finish()
    except BaseException:
        if stop:
            stop()
        job.finish()
        raise
    job.reraise()
    return job.result


def beside(work: Callable[[], T], chore: Callable[[], object], stop: Callable[[], object]) -> T:
    """Do the work here, and the chore on another thread if one can start.

    If the work fails or an interrupt comes, `stop` may hurry the chore, which is waited for.
    """
    job = _Job(chore)
    try:
        job.begin()
        result = work()
        job.finish()
    except BaseException:
        stop()
        job.finish()
        raise
    job.reraise()
    return result


def in_background(work: Callable[[], object]) -> None:
    """For a brief step that is not safe on the main thread, such as starting a thread."""
    if on_main_thread():
        start_new_thread(work, ())
    else:
        work()


class Finalizer:
    """Like `weakref.finalize`, but no interrupt loses the clean-up, or stops it half way.

    It is waited for only so long, since a signal handler or the collector may ask for it on a
    thread that holds a lock that it needs.
    """

    def __init__(self, owner: object, clean_up: Callable[[], object], patience: float) -> None:
        self._job, self._patience = _Job(clean_up), patience
        # An interrupt may land in a callback that is written in Python, but not in this one.
        self._backstop = weakref.ref(owner, self._job.start)
        weakref.finalize(owner, self)

    def __call__(self) -> None:
        self._job.finish(self._patience)
        if error := self._job.error:
            self._job.error = None
            raise error
