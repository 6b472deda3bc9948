"""Large arrays, each in a file named after its content, so that programs share them."""

from __future__ import annotations

import ctypes
import mmap
import os
import time
import weakref
from contextlib import suppress
from dataclasses import replace

import numpy as np

from plait.ir import Array
from plait.support import permissions
from plait.support.cache_folder import Folder, hash_of

# File systems keep times by the kernel's tick, or else to one or two whole seconds.
_TICK, _COARSE_TICK = 0.02, 2.0


def fetch(folder: Folder, key: str) -> Array:
    """Raises `OSError`. It is hashed once, and again only if it is no longer the same file."""
    with folder.open("weights", key) as file:
        status = os.fstat(file.fileno())
        folder = replace(folder, is_public=permissions.others_read(status))
        identity = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if folder.read_json("verified", key) != identity:
            is_settled = _settle(status)
            if hash_of(file).hex() != key:
                raise OSError(f"{file.name} is damaged")
            if is_settled:
                with suppress(OSError):
                    os.fsync(file.fileno())  # Or a power cut could keep only the record.
                    folder.write_json("verified", key, identity, evicts=False)
        return _mapped(file.fileno(), status.st_size)


def is_stored(folder: Folder, key: str) -> bool:
    with suppress(OSError):
        return fetch(folder, key) is not None
    return False


def _settle(status: os.stat_result) -> bool:
    """Whether any further write would alter its times, which one in the same tick would not."""
    settled = status.st_ctime + (_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK)
    if 0 < (wait := settled - time.time()) <= _TICK:
        time.sleep(wait)
    return wait <= _TICK


def _mapped(descriptor: int, size: int) -> Array:
    """By the C library, since Python's `mmap` would hold a descriptor for each file."""
    if os.name != "posix":
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    libc, length = ctypes.CDLL(None), ctypes.c_size_t(size)
    libc.mmap.restype = ctypes.c_ssize_t
    start = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_long())
    if start == -1:
        raise OSError(f"cannot map {size} bytes")
    memory = (ctypes.c_ubyte * size).from_address(start)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(start), length).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
