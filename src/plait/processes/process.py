"""One child, as its parent sees it."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from plait.backends.watch import Watch
from plait.errors import BackendError, DeadlineError, PlaitError, warn
from plait.processes.channel import Channel
from plait.processes.child import NUMBER_BYTES
from plait.processes.shared import SharedMemory

# Seconds that a worker has to stop a request that is overdue, before it is killed.
GRACE = 1.0
_POLL_SECONDS = 0.02

# A new interpreter, which never imports the user's program: so that needs no `__main__` guard.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[5:]; "
    "from plait.processes.child import main; main(sys.argv[1], *map(int, sys.argv[2:5]))"
)


class Lost(Exception):
    """The worker has died, or was killed because it hung."""


class Reply(NamedTuple):
    answer: Any
    tensors: list[Any]  # They last until the next request.
    warnings: list[str]


class Process:
    def __init__(self, service: str, memory: SharedMemory | None, window: int = 0) -> None:
        """`service` is a class, as `module:name`, whose methods the child runs."""
        ours, theirs = socket.socketpair()
        ours.settimeout(_POLL_SECONDS)
        theirs.setblocking(True)
        shared = memory.descriptor if memory else -1
        paths = [*map(os.fspath, sys.path), str(Path(__file__).parents[2])]
        try:
            with theirs:
                self._child = subprocess.Popen(
                    [
                        sys.executable,
                        "-c",
                        _PROGRAM,
                        service,
                        *map(str, (theirs.fileno(), shared, window)),
                        *paths,
                    ],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    pass_fds={theirs.fileno(), shared} - {-1},
                    start_new_session=True,  # Ctrl-C is the parent's to handle.
                )
        except OSError as error:
            ours.close()
            raise BackendError(f"cannot start a worker: {error}") from None
        self._channel, self._numbers = Channel(ours, memory, window), count()
        self.pid = self._child.pid

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: Sequence[Any], tensors: Sequence[Any], watch: Watch) -> Reply:
        """Raises the child's error if it has one, or `Lost`."""
        number, overdue = next(self._numbers), 0.0

        def meanwhile() -> None:
            nonlocal overdue
            if overdue and time.monotonic() > overdue + GRACE:
                raise Lost("it outlived the timeout")
            if not overdue:
                try:
                    watch.check()
                except DeadlineError:
                    assert self._child.stdin
                    overdue = time.monotonic()
                    self._child.stdin.write(number.to_bytes(NUMBER_BYTES, "little"))

        limits = watch.is_armed, watch.has_timeout
        try:
            self._channel.send((number, limits, *request), tensors, meanwhile)
            (answer, warnings), results = self._channel.receive(meanwhile)
        except ConnectionError:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(GRACE)
            self.kill()
            code = self._child.returncode
            raise Lost(signal.strsignal(-code) if code < 0 else f"exit status {code}") from None
        except BaseException:
            self.kill()  # Its answer would be taken for the next request's.
            raise
        if not isinstance(answer, PlaitError):
            return Reply(answer, results, warnings)
        for warning in warnings:
            warn(warning)
        if isinstance(answer, DeadlineError):
            watch.check()  # The child knows only that it was cancelled.
        raise answer

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
        self._hang_up()

    def disown(self) -> None:
        """In a forked child, whose copies of the pipes would keep the worker alive."""
        self._child.returncode = 0
        self._hang_up()

    def _hang_up(self) -> None:
        assert self._child.stdin
        self._child.stdin.close()
        self._channel.close()
