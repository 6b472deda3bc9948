"""A child's whole life: each request names a method of its service, and is answered in turn."""

from __future__ import annotations

import math
import os
import threading
import traceback
import warnings
from contextlib import suppress
from pkgutil import resolve_name

from plait.support.call_context import UNLIMITED, CallContext
from plait.support.errors import BackendError, PlaitError
from plait.support.processes.channel import Channel
from plait.support.processes.shared import SharedMemory
from plait.support.processes.spawning import adopt

# A request's number, on the worker's standard input, cancels that request.
NUMBER_BYTES = 8


class _Lifeline(threading.Thread):
    """Standard input ends when the parent does, even by SIGKILL, and whatever runs here."""

    cancelled = -1

    def __init__(self) -> None:
        super().__init__(daemon=True)
        # On Windows, whatever else touched that file would wait for the read, as some DLLs do when
        # they are loaded. So the rest of the process gets an empty input.
        self._descriptor = os.dup(0)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

    def run(self) -> None:
        while number := os.read(self._descriptor, NUMBER_BYTES):
            self.cancelled = int.from_bytes(number, "little")
        os._exit(0)


def main(service: str, descriptor: int, handle: int, size: int, window: int) -> None:
    pipe = adopt(descriptor)
    lifeline, number = _Lifeline(), 0
    lifeline.start()
    server = resolve_name(service)()
    channel = Channel(pipe, SharedMemory(handle, size) if size else None, window)
    armed = CallContext(cancelled=lambda: lifeline.cancelled == number)
    # The parent keeps the time.
    timed = CallContext(math.inf, lambda: lifeline.cancelled == number)
    with warnings.catch_warnings(record=True) as caught, suppress(ConnectionError):
        warnings.simplefilter("always", UserWarning)
        while True:
            (number, (is_armed, has_timeout), method, *arguments), tensors = channel.receive()
            context = timed if has_timeout else armed if is_armed else UNLIMITED
            try:
                answer, results = getattr(server, method)(tensors, context, *arguments)
            except PlaitError as error:
                answer, results = error, ()
            except Exception:
                answer, results = BackendError(f"a worker failed:\n{traceback.format_exc()}"), ()
            channel.send((answer, [*dict.fromkeys(str(each.message) for each in caught)]), results)
            caught.clear()
            del answer, results, tensors
