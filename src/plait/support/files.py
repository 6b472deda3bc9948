"""Work on files that POSIX, macOS and Windows each need done differently."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import BinaryIO

if sys.platform == "win32":
    from plait.support import win32

_F_BARRIERFSYNC = 85  # Of macOS, which Python's `fcntl` does not name.


def open_movable(path: str, flags: int, mode: int = 0o666) -> int:
    """An `opener` for a file that others may rename meanwhile, as POSIX always lets them."""
    if sys.platform == "win32":
        return win32.open_shared(path, flags)
    return os.open(path, flags, mode)


def sync(file: BinaryIO) -> None:
    """Its content reaches the disk before anything that is written later. Raises `OSError`."""
    file.flush()
    if sys.platform == "darwin":
        import fcntl

        # `fsync` lets the drive reorder writes. Not every file system has the barrier.
        with suppress(OSError):
            fcntl.fcntl(file.fileno(), _F_BARRIERFSYNC)
            return
    if sys.platform == "win32" and not file.writable():
        with open(file.name, "rb+", opener=open_movable) as writable:
            os.fsync(writable.fileno())
    else:
        os.fsync(file.fileno())


def changed_ns(status: os.stat_result) -> int:
    """When the file last changed. On Windows, `st_ctime` is only when it was made."""
    if sys.platform == "win32":
        return max(status.st_ctime_ns, status.st_mtime_ns)
    return status.st_ctime_ns


def statuses(paths: Sequence[str]) -> list[os.stat_result]:
    """Raises `OSError`. Windows opens a file to tell its status, but a listing has them all."""
    listed: dict[str, os.stat_result] = {}
    if sys.platform == "win32":
        for folder in set(map(os.path.dirname, paths)):
            listed |= {entry.path: entry.stat() for entry in list(os.scandir(folder))}
    return [listed.get(path) or os.stat(path) for path in paths]


def leaves_folder(name: str) -> bool:
    """Whether a name that should be relative is not. On Windows, `/x` and `C:x` are not either."""
    path = PurePath(name)
    return bool(path.anchor) or ".." in path.parts


def write_failure(error: OSError) -> str:
    """In words. Windows gives no hint of the usual cause."""
    reason = str(error.strerror or error)
    if sys.platform == "win32" and isinstance(error, PermissionError):
        return f"{reason.rstrip('.')}; if another program has it open, close it there"
    return reason
