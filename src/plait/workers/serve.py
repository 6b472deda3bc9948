"""A worker's whole life: it loads the model, and then answers one request at a time."""

from __future__ import annotations

import os
import socket
import threading
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from plait.backends.watch import UNWATCHED, Watch
from plait.errors import BackendError, PlaitError
from plait.origin import Origin
from plait.reports import Explanation, Profile
from plait.runtime.trace import Span
from plait.workers.channel import Channel
from plait.workers.shared import SharedMemory

# A request's number, on the worker's standard input, cancels that request.
NUMBER_BYTES = 8


class _Replica:
    """A request names a method, which gives an answer and some tensors."""

    def load(self, _: Sequence[Any], watch: Watch, origin: Origin) -> tuple[Any, Sequence[Any]]:
        self._origin, self._program = origin, origin.obtain().program
        self._names = [spec.name for spec in self._program.interface.inputs]
        return (self._program.interface, self._program.sharding.workload), ()

    def run(self, inputs: Sequence[Any], watch: Watch) -> tuple[Any, Sequence[Any]]:
        return None, self._program.run(self._feeds(inputs), watch)

    def run_logged(self, inputs: Sequence[Any], watch: Watch) -> tuple[Any, Sequence[Any]]:
        root = Span(wants_kernels=False)
        results = self._program.run(self._feeds(inputs), watch.probed(root))
        root.end = time.perf_counter()
        return root.summary(), results

    def warm_up(self, inputs: Sequence[Any], watch: Watch) -> tuple[Any, Sequence[Any]]:
        self._program.warm_up(self._feeds(inputs))
        return None, ()

    def report(
        self, inputs: Sequence[Any], watch: Watch, kind: type[Explanation | Profile]
    ) -> tuple[Any, Sequence[Any]]:
        return kind(self._program.trace(self._feeds(inputs))), ()

    def tensors(
        self, inputs: Sequence[Any], watch: Watch, names: Sequence[str] | None
    ) -> tuple[Any, Sequence[Any]]:
        found = dict(self._origin.tensors(names, self._feeds(inputs)))
        return list(found), list(found.values())

    def _feeds(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, inputs, strict=True))


class _Lifeline(threading.Thread):
    """Standard input ends when the parent does, even by SIGKILL, and whatever runs here."""

    cancelled = -1

    def run(self) -> None:
        while number := os.read(0, NUMBER_BYTES):
            self.cancelled = int.from_bytes(number, "little")
        os._exit(0)


def main(pipe: int, descriptor: int, window: int) -> None:
    lifeline, replica, number = _Lifeline(daemon=True), _Replica(), 0
    lifeline.start()
    memory = SharedMemory(descriptor) if descriptor >= 0 else None
    channel = Channel(socket.socket(fileno=pipe), memory, window)
    armed = Watch(cancelled=lambda: lifeline.cancelled == number)
    with warnings.catch_warnings(record=True) as caught, suppress(ConnectionError):
        warnings.simplefilter("always", UserWarning)
        while True:
            (number, is_armed, method, *arguments), tensors = channel.receive()
            watch = armed if is_armed else UNWATCHED
            try:
                answer, results = getattr(replica, method)(tensors, watch, *arguments)
            except PlaitError as error:
                answer, results = error, ()
            except Exception:
                answer, results = BackendError(f"a worker failed:\n{traceback.format_exc()}"), ()
            channel.send((answer, [str(warning.message) for warning in caught]), results)
            caught.clear()
            del answer, results, tensors
