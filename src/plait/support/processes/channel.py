"""Messages between a worker and its parent, with their tensors in shared memory where possible."""

from __future__ import annotations

import pickle
import select
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from plait.support.host_memory import Array, address_of
from plait.support.interrupts import POLL_SECONDS
from plait.support.memory_planner import aligned
from plait.support.processes.shared import WINDOW, SharedMemory
from plait.support.resources import allowed_threads

_HEADER, _FIRST_READ = 8, 1 << 12
# Waking a core that has gone idle takes about as long as a small request, so an end waits awake.
_SPIN_SECONDS = 150e-6
_POLL_MILLISECONDS = round(POLL_SECONDS * 1000)


class Channel:
    """The two ends take turns, so one window serves both directions.

    If the socket does not block, `meanwhile` is called every so often during a wait. A timeout on
    the socket would not do, since a signal handler may raise `TimeoutError` too.
    """

    def __init__(self, pipe: socket.socket, memory: SharedMemory | None, window: int) -> None:
        self._pipe, self._memory, self._window = pipe, memory, window
        self.close = pipe.close
        self._readable, self._writable = _polls(pipe)
        self._spin = _SPIN_SECONDS * (allowed_threads() > 1)

    @property
    def is_silent(self) -> bool:
        """Whether the other end has neither sent anything nor hung up."""
        return not self._readable(0)

    def send(
        self, message: object, tensors: Sequence[Any], meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        body = pickle.dumps((message, [*self._stowed(tensors)]), pickle.HIGHEST_PROTOCOL)
        rest = memoryview(len(body).to_bytes(_HEADER, "little") + body)
        while rest:
            try:
                rest = rest[self._pipe.send(rest) :]
            except BlockingIOError:
                if not self._writable(_POLL_MILLISECONDS):
                    meanwhile()

    def receive(self, meanwhile: Callable[[], None] = lambda: None) -> tuple[Any, list[Any]]:
        """Tensors may be views of the window, which last until this end sends again."""
        content, filled, size = bytearray(_FIRST_READ), 0, _HEADER
        awake_until = time.perf_counter() + self._spin
        while not self._readable(0) and time.perf_counter() < awake_until:
            pass
        while filled < size:
            try:
                count = self._pipe.recv_into(memoryview(content)[filled:])
            except BlockingIOError:
                if not self._readable(_POLL_MILLISECONDS):
                    meanwhile()
                continue
            if not count:
                raise ConnectionResetError
            if filled < _HEADER <= filled + count:
                size += int.from_bytes(content[:_HEADER], "little")
                content += bytes(max(size - len(content), 0))
            filled += count
        message, tensors = pickle.loads(memoryview(content)[_HEADER:])
        return message, [self._view(*x) if type(x) is tuple else x for x in tensors]

    def _view(self, shape: tuple[int, ...], dtype: Any, offset: int) -> Array:
        assert self._memory
        return np.ndarray(shape, dtype, self._memory.bytes, offset)

    def _stowed(self, tensors: Sequence[Any]) -> Iterator[Any]:
        """With the arguments of `_view` for each that can be shared. No tensor is a tuple."""
        memory, free, end = self._memory, self._window * WINDOW, (self._window + 1) * WINDOW
        for x in tensors:
            if not memory or type(x) is not np.ndarray or x.dtype.hasobject:
                yield x
                continue
            dtype = x.dtype.str if x.dtype.isbuiltin == 1 else x.dtype
            offset = address_of(x) - memory.address
            if 0 <= offset < memory.bytes.size and x.flags.c_contiguous:
                yield x.shape, dtype, offset
            elif free + x.nbytes <= end:
                self._view(x.shape, dtype, free)[...] = x
                yield x.shape, dtype, free
                free += aligned(x.nbytes)
            else:
                yield x


def _polls(pipe: socket.socket) -> tuple[Callable[[int], object], Callable[[int], object]]:
    """Each waits up to so many milliseconds: one until it can read, and one until it can write."""
    if sys.platform == "win32":
        # It has no `poll`. Elsewhere, `select` fails on a descriptor past 1,023.
        return (
            lambda wait: select.select([pipe], [], [], wait / 1000)[0],
            lambda wait: select.select([], [pipe], [], wait / 1000)[1],
        )
    reading, writing = select.poll(), select.poll()
    reading.register(pipe, select.POLLIN)
    writing.register(pipe, select.POLLOUT)
    return reading.poll, writing.poll
