"""The memory that children share with their parent.

It is one sparse file without a name, or on Windows a section of the paging file. Only pages that
are written exist, no size of /dev/shm limits it, and it is gone with the last process that has it,
however they end.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from ctypes import CDLL, c_size_t
from importlib import import_module

import numpy as np

from plait.support.host_memory import Array, address_of

# Each worker's, for the tensors of its one request in flight. Any that do not fit take the pipe.
WINDOW = 64 << 20
_MAP_FIXED = 0x10  # Linux's, which Python's mmap does not offer.


class SharedMemory:
    """The windows, and then the room for `Model.buffer`."""

    def __init__(self, handle: int, size: int, windows: int = 0) -> None:
        """`handle` is a descriptor, or on Windows a random number that names the section."""
        self.handle = handle
        if sys.platform == "win32":
            self._map = mmap.mmap(-1, size, tagname=f"plait-{handle}")
        else:
            weakref.finalize(self, os.close, handle)
            self._map = mmap.mmap(handle, size)
        self.bytes = np.frombuffer(self._map, np.uint8)
        self.address = address_of(self.bytes)
        self._first_free = windows * WINDOW
        self._buffers: dict[int, int] = {}  # From start to end.
        self._lock, self._owner = threading.Lock(), os.getpid()
        _all.add(self)

    @staticmethod
    def create(windows: int, room: int = 0) -> SharedMemory | None:
        """None where the system refuses. Only Linux, which can take pages back, gives `room`."""
        size = windows * WINDOW + (room if sys.platform == "linux" else 0)
        try:
            return SharedMemory(_new_handle(size), size, windows)
        except (AttributeError, OSError):
            return None

    @property
    def has_room(self) -> bool:
        return self._first_free < len(self._map)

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

    def shared_pages(self) -> list[Array]:
        """Those of each buffer. In a forked child, they are private already."""
        spans = self._buffers.copy() if os.getpid() == self._owner else {}
        return [self.bytes[start:end] for start, end in spans.items()]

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


def _new_handle(size: int) -> int:
    if sys.platform == "win32":
        return int.from_bytes(os.urandom(16))
    descriptor = os.memfd_create("plait") if sys.platform == "linux" else _unnamed_segment()
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _unnamed_segment() -> int:
    """`multiprocessing.shared_memory` would start a process to watch the name."""
    posix = import_module("_posixshmem")
    name = f"/plait-{os.urandom(8).hex()}"  # macOS allows 31 characters.
    descriptor: int = posix.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    posix.shm_unlink(name)
    return descriptor


def _before_fork() -> None:
    """The child cannot make these copies, since the parent may by then have written on."""
    shared = (pages for memory in list(_all) for pages in memory.shared_pages())
    _forking.copies = [(pages, pages.copy()) for pages in shared]


def _take_copies() -> list[tuple[Array, Array]]:
    copies: list[tuple[Array, Array]] = vars(_forking).pop("copies", [])
    return copies


def _unshare() -> None:
    """A forked child's buffers are its own, as all its other arrays are."""
    for pages, content in _take_copies():
        address, size = c_size_t(address_of(pages)), c_size_t(pages.size)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        CDLL(None).mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, c_size_t(0))
        pages[...] = content


_all: weakref.WeakSet[SharedMemory] = weakref.WeakSet()
_forking = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_take_copies, after_in_child=_unshare)
