"""Large arrays, each in a file named after its content, so that programs share them."""

from __future__ import annotations

import ctypes
import mmap
import os
import stat
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from plait.ir import Array
from plait.support.cache_folder import Folder, hash_of
from plait.support.files import changed_ns, sync

_TICK, _COARSE_TICK = 0.02, 2.0  # Of files' times: the kernel's, or else whole seconds.


def fetch(folder: Folder, key: str) -> Array:
    """Raises `OSError`. It is hashed once, and again only if it is no longer the same file."""
    with folder.open("weights", key) as file:
        status = os.fstat(file.fileno())
        folder = replace(folder, is_public=bool(status.st_mode & stat.S_IROTH))
        identity = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if folder.read_json("verified", key) != identity:
            # A write within the tick of the last one would leave the times as they are.
            changed = changed_ns(status)
            tick = _TICK if changed % 10**9 else _COARSE_TICK
            if 0 < (wait := changed / 1e9 + tick - time.time()) <= _TICK:
                time.sleep(wait)
            if hash_of(file).hex() != key:
                raise OSError(f"{file.name} is damaged")
            if wait <= _TICK:
                with suppress(OSError):
                    sync(file)  # Or a power cut could keep only the record.
                    folder.write_json("verified", key, identity, evicts=False)
        return _mapped(file.fileno(), status.st_size)


def is_stored(folder: Folder, key: str) -> bool:
    with suppress(OSError):
        return fetch(folder, key) is not None
    return False


@cache
def _c_library() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc


def _mapped(descriptor: int, size: int) -> Array:
    """By the C library, since Python's `mmap` would hold a descriptor for each file."""
    if os.name != "posix":
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    libc, length = _c_library(), ctypes.c_size_t(size)
    start = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_long())
    if start == -1:
        raise OSError(f"cannot map {size} bytes")
    memory = (ctypes.c_ubyte * size).from_address(start)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(start), length).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
