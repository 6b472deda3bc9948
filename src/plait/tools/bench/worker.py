"""An engine in a process of its own, so that no two share threads, a heap or a crash."""

from __future__ import annotations

import multiprocessing
import os
import signal
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from plait.ir import Array
from plait.support.errors import BackendError, PlaitError
from plait.support.processes.spawning import cause_of_exit
from plait.support.text_tables import printable_lines
from plait.tools.bench import engines

# Seconds that a process gets to leave by itself.
GRACE = 2.0


class Worker:
    def __init__(self, name: str) -> None:
        self.name = name
        # Not forked: the threads of libraries that are loaded here would be missing there.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, theirs), daemon=True)
        self._process.start()
        # With this end closed here, the worker's death reads as the end of the pipe.
        theirs.close()

    def load(self, job: engines.Job) -> dict[str, Array]:
        """Prepare the model, and return its outputs."""
        outputs: dict[str, Array] = self._ask(job)
        return outputs

    def time(self, duration: float) -> float:
        """The median seconds for a call, over a turn of about this duration."""
        return float(self._ask(duration))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pipe.close()
        self._process.join(GRACE)
        self._process.kill()
        self._process.join()

    def _ask(self, request: engines.Job | float) -> Any:
        try:
            self._pipe.send(request)
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(GRACE)
            cause = cause_of_exit(self._process.exitcode)
            raise BackendError(f"{self.name} crashed ({cause})") from None
        if isinstance(answer, PlaitError):
            raise answer
        return answer


def _serve(name: str, pipe: Connection) -> None:
    # Ctrl-C is the parent's to handle, and so is stdout, which may be carrying JSON.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    warnings.formatwarning = lambda message, *_, **__: printable_lines(f"warning: {message}\n")
    with suppress(EOFError, ConnectionError):
        while True:
            request = pipe.recv()
            try:
                if isinstance(request, engines.Job):
                    engine = engines.start(name, request)
                    pipe.send(engine.outputs())
                else:
                    pipe.send(engines.median_time(engine.call, request))
            except PlaitError as error:
                pipe.send(error)
            # Other engines raise types of their own, which the parent would have to import.
            except Exception as error:
                reason = str(error).strip() or type(error).__name__
                pipe.send(BackendError(f"{name} failed: {reason}"))
