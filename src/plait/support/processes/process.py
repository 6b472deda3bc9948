"""One child, as its parent sees it."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from plait.support.call_context import CallContext
from plait.support.errors import BackendError, DeadlineError, PlaitError, warn
from plait.support.interrupts import reraise_interrupt, shielded
from plait.support.processes.channel import Channel
from plait.support.processes.child import NUMBER_BYTES
from plait.support.processes.shared import SharedMemory
from plait.support.processes.spawning import cause_of_exit, socket_pair, spawn

# Seconds that a worker has to stop a request that is overdue, before it is killed.
GRACE = 1.0

# A new interpreter, which never imports the user's program: so that needs no `__main__` guard.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[6:]; "
    "from plait.support.processes.child import main; main(sys.argv[1], *map(int, sys.argv[2:6]))"
)


class Lost(Exception):
    """The worker has died, or was killed because it hung."""


class Reply(NamedTuple):
    answer: Any
    tensors: list[Any]  # They last until the next request.
    warnings: list[str]


class Process:
    """Its owner stores it before starting it, so that no interrupt makes an orphan."""

    def __init__(self, service: str, memory: SharedMemory | None, window: int = 0) -> None:
        """`service` is a class, as `module:name`, whose methods the child runs."""
        self._service, self._memory, self._window = service, memory, window
        # `Popen` has a lock that an interrupt can leave held, so only shielded code touches it.
        self._child: subprocess.Popen[bytes] | None = None
        self._changing, self._numbers = threading.Lock(), count()
        self._is_idle = self._is_killed = False
        self._status = 0

    @property
    def is_ready(self) -> bool:
        """Whether it lives, and owes no answer that would be taken for the next request's."""
        return self._is_idle and not self._is_killed and self._channel.is_silent

    def start(self) -> None:
        """Raises `Lost` if it has been killed."""
        shielded(self._start)

    def ask(self, request: Sequence[Any], tensors: Sequence[Any], context: CallContext) -> Reply:
        """Raises the child's error if it has one, or `Lost`."""
        number, overdue = next(self._numbers), 0.0

        def meanwhile() -> None:
            nonlocal overdue
            if overdue and time.monotonic() > overdue + GRACE:
                raise Lost("it outlived the timeout")
            if not overdue:
                try:
                    context.check()
                except DeadlineError:
                    overdue = time.monotonic()
                    self._cancel(number)

        limits = context.is_armed, context.has_timeout
        try:
            self._is_idle = False
            self._channel.send((number, limits, *request), tensors, meanwhile)
            (answer, warnings), results = self._channel.receive(meanwhile)
            self._is_idle = True
        except ConnectionError as error:
            self.kill(GRACE)
            reraise_interrupt(error)
            raise Lost(cause_of_exit(self._status)) from None
        except BaseException:
            self._lifeline.close()  # This alone ends it, should another interrupt come.
            self.kill()
            raise
        if not isinstance(answer, PlaitError):
            return Reply(answer, results, warnings)
        for warning in warnings:
            warn(warning)
        if isinstance(answer, DeadlineError):
            context.check()  # The child knows only that it was cancelled.
        raise answer

    def kill(self, grace: float = 0) -> None:
        """It has `grace` seconds to end by itself."""
        self._is_killed = True
        shielded(partial(self._kill, grace))

    def disown(self) -> None:
        """In a forked child, whose copies of the pipes would keep the worker alive."""
        if self._child:
            self._child.returncode = 0
            self._hang_up()

    def _cancel(self, number: int) -> None:
        try:
            self._lifeline.write(number.to_bytes(NUMBER_BYTES, "little"))
        except OSError as error:  # It has died, as the socket is about to show.
            reraise_interrupt(error)

    def _start(self) -> None:
        with self._changing:
            if self._is_killed:
                raise Lost("it was killed")
            ours, theirs = socket_pair()
            try:
                with theirs:
                    child = self._spawn(theirs)
            except OSError as error:
                ours.close()
                raise BackendError(f"cannot start a worker: {error}") from None
            assert child.stdin
            self._channel, self._lifeline = Channel(ours, self._memory, self._window), child.stdin
            self._child, self.pid, self._is_idle = child, child.pid, True

    def _spawn(self, pipe: socket.socket) -> subprocess.Popen[bytes]:
        memory = self._memory
        handle, size = (memory.handle, memory.bytes.size) if memory else (-1, 0)
        paths = [*map(os.fspath, sys.path), str(Path(__file__).parents[3])]
        numbers = map(str, (pipe.fileno(), handle, size, self._window))
        return spawn(["-c", _PROGRAM, self._service, *numbers, *paths], pipe, {handle} - {-1})

    def _kill(self, grace: float) -> None:
        with self._changing:
            if child := self._child:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(grace)
                child.kill()
                self._status = child.wait()
                self._hang_up()

    def _hang_up(self) -> None:
        self._child = None
        self._lifeline.close()
        self._channel.close()
