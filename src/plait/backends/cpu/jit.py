"""Loads object code into this process."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from plait.support.errors import BackendError
from plait.support.interrupts import in_background, shielded

if sys.platform == "win32":
    from plait.backends.cpu import coff
    from plait.support import win32

# All libraries share one linker, and llvmlite locks only one call at a time.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A fork waits until no other thread is inside LLVM, whose state the child could not mend.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
_library_numbers = itertools.count()


class Library:
    """Loaded machine code, which is unloaded when this object goes."""

    def __init__(self, objects: Sequence[bytes], names: Iterable[str]) -> None:
        self._objects, self._names = objects, list(names)
        # No interrupt may come while llvmlite's own lock is being taken or released.
        self._symbols = shielded(partial(_link, self, objects, self._names))
        self.addresses = np.array([self.address(name) for name in self._names], np.int64)

    def recipe(self) -> Sequence[object]:
        return Library, self._objects, self._names

    def address(self, name: str) -> int:
        return self._symbols[name]


def _link(owner: Library, objects: Sequence[bytes], names: Sequence[str]) -> dict[str, int]:
    """The addresses of the names, which last as long as the owner."""
    if sys.platform == "win32":
        image = coff.link(objects, _windows_function)
        start = win32.map_code(image.code)
        weakref.finalize(owner, win32.unmap_code, start).atexit = False
        return {name: start + image.offsets[name] for name in names}
    with lock:
        # The process supplies what LLVM calls on older CPUs, such as `floorf`.
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in names:
            builder.export_symbol(name)
        tracker = builder.link(_linker(), f"plait{next(_library_numbers)}")
    weakref.finalize(owner, in_background, partial(_unload, tracker)).atexit = False
    return {name: int(tracker[name]) for name in names}


@cache
def _windows_function(name: str) -> int:
    """From the C library that Python uses: older ones in the process have the same names.

    Only the stack probe is the system's. It touches each page of a large frame in turn.
    """
    library = "ntdll" if name == "__chkstk" else "ucrtbase"
    try:
        function = ctypes.CDLL(library)[name]
    except AttributeError:
        raise BackendError(f"{library}.dll lacks {name}") from None
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _unload(tracker: Any) -> None:
    with lock:
        tracker.close()


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker may put an object's last section out of its code's reach, and then aborts.
    return llvm.create_lljit_compiler(use_jit_link=True)
