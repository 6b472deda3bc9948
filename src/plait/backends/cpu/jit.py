"""Loads object code into this process."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from plait.support.interrupts import in_background, shielded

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
        self._objects, names = objects, list(names)
        # No interrupt may come while llvmlite's own lock is being taken or released.
        shielded(partial(self._link, names))
        self._names = names
        self.addresses = np.array([self.address(name) for name in names], np.int64)

    def _link(self, names: Sequence[str]) -> None:
        with lock:
            # The process supplies what LLVM calls on older CPUs, such as `floorf`.
            builder = llvm.JITLibraryBuilder().add_current_process()
            for code in self._objects:
                builder.add_object_img(code)
            for name in names:
                builder.export_symbol(name)
            self._tracker = builder.link(_linker(), f"plait{next(_library_numbers)}")
        weakref.finalize(self, in_background, partial(_unload, self._tracker)).atexit = False

    def recipe(self) -> Sequence[object]:
        return Library, self._objects, self._names

    def address(self, name: str) -> int:
        return int(self._tracker[name])


def _unload(tracker: Any) -> None:
    with lock:
        tracker.close()


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker may put an object's last section out of its code's reach, and then aborts.
    return llvm.create_lljit_compiler(use_jit_link=True)
