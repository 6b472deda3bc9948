"""The memory that children share with their parent.

It is one sparse file without a name. Only pages that are written exist, no size of /dev/shm limits
it, and it is gone with the last process that has it, however they end.
"""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from ctypes import CDLL, c_size_t

import numpy as np

from plait.backends.memory import address_of
from plait.ir import Array

# Each worker's, for the tensors of its one request in flight. Any that do not fit take the pipe.
WINDOW = 64 << 20
_MAP_FIXED = 0x10  # Linux's, which Python's mmap does not offer.


class SharedMemory:
    """The windows, and then the room for `Model.buffer`."""

    def __init__(self, descriptor: int, windows: int = 0) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._map = mmap.mmap(descriptor, 0)
        self.bytes = np.frombuffer(self._map, np.uint8)
        self.address = address_of(self.bytes)
        self._first_free = windows * WINDOW
        self._buffers: dict[int, int] = {}  # From start to end.
        self._lock, self._owner = threading.Lock(), os.getpid()

    @staticmethod
    def create(windows: int, room: int = 0) -> SharedMemory | None:
        """None where the system has no such files."""
        try:
            descriptor = os.memfd_create("plait")
        except (AttributeError, OSError):
            return None
        try:
            os.ftruncate(descriptor, windows * WINDOW + room)
        except OSError:
            os.close(descriptor)
            return None
        try:
            return SharedMemory(descriptor, windows)
        except OSError:
            return None

    def buffer(self, size: int) -> Array:
        """Zeroed bytes, which are free again once no array refers to them."""
        room = max(size + -size % mmap.PAGESIZE, mmap.PAGESIZE)
        with self._lock:
            start = next((start for start, end in self._gaps() if end - start >= room), None)
            if start is None:
                raise MemoryError(f"cannot allocate {size} bytes")
            self._buffers[start] = start + room
        array = np.frombuffer(self._map, np.uint8, size, start)
        weakref.finalize(array, self._free, start, room).atexit = False
        return array

    def unshare(self) -> None:
        """In a forked child: make its buffers its own, as all other arrays are."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        for start, end in self._buffers.copy().items():
            content, (address, size) = (
                self.bytes[start:end].copy(),
                map(c_size_t, (self.address + start, end - start)),
            )
            CDLL(None).mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, c_size_t(0))
            self.bytes[start:end] = content

    def _gaps(self) -> Iterator[tuple[int, int]]:
        free = self._first_free
        for start, end in sorted(self._buffers.copy().items()):
            yield free, start
            free = end
        yield free, len(self._map)

    def _free(self, start: int, room: int) -> None:
        if os.getpid() == self._owner:  # A forked child must leave its parent's pages alone.
            self._map.madvise(mmap.MADV_REMOVE, start, room)
            del self._buffers[start]
