"""The process's one pool of native threads.

Threads and locks come from CPython's portable thread API, which works without the GIL. The
workers run generated code only, and Python does not know of them.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_ulong, c_void_p
from functools import cache
from typing import Any

import numpy as np

from plait.backends.cpu import dispatch, jit
from plait.backends.cpu.dispatch import WORD, PoolField, WorkerField, WorkerState
from plait.backends.cpu.kernel_cache import KernelCache
from plait.backends.cpu.target import host_targets
from plait.support.errors import BackendError
from plait.support.host_memory import address_of, allocate
from plait.support.resources import MAX_THREADS

_api = ctypes.pythonapi
_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", _api))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", _api))
_start_thread = ctypes.PYFUNCTYPE(c_ulong, c_void_p, c_void_p)(("PyThread_start_new_thread", _api))
_NO_THREAD = c_ulong(-1).value


class ThreadPool:
    def __init__(self, library: jit.Library) -> None:
        self._library = library
        self._words = allocate((PoolField.WORKERS + MAX_THREADS * WorkerField.SIZE) * WORD).view(
            np.int64
        )
        self._address = address_of(self._words)
        self._words[PoolField.ACQUIRE] = _function_address(_api.PyThread_acquire_lock)
        self._words[PoolField.RELEASE] = _function_address(_api.PyThread_release_lock)
        self._words[PoolField.YIELD] = _function_address(_yield_function())
        self._words[PoolField.RESTING] = 0
        self._words[PoolField.TAKE_PART] = self._library.address("take_part")
        self._words[PoolField.JOIN] = self._library.address("join")
        self.trap, self.stamp = map(self._library.address, ("trap", "stamp"))
        self.ticks = ctypes.PYFUNCTYPE(c_int64)(self._library.address("ticks"))
        # A CFUNCTYPE releases the GIL for the length of the call.
        self._run = ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p)(self._library.address("run"))
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)
        # Workers may be inside the code while the interpreter exits, so it is never unloaded.
        _api.Py_IncRef(ctypes.py_object(self))

    def run(self, frame: int, lanes: int) -> int:
        """Run the plan of the frame at this address, and return its status."""
        if lanes > self._workers + 1:
            self._grow(lanes - 1)
        status: int = self._run(self._address, frame)
        return status

    def rest(self) -> None:
        """Idle workers sleep at once, until the next call."""
        self._words[PoolField.RESTING] = 1

    def recipe(self) -> Sequence[object]:
        return shared_pool, self._library

    def _forget_workers(self) -> None:
        self._growing = threading.Lock()
        self._threads: list[int] = []
        self._workers = self._words[PoolField.WORKER_COUNT] = 0

    def _grow(self, workers: int) -> None:
        with self._growing:
            self._start_workers(workers)
            self._words[PoolField.WORKER_COUNT] = self._workers = len(self._threads)
        if self._workers < workers:
            raise BackendError(f"cannot start {workers} threads: pass a lower `threads`")

    def _start_workers(self, workers: int) -> None:
        for number in range(len(self._threads), workers):
            record = self._words[PoolField.WORKERS + number * WorkerField.SIZE :]
            lock = _new_lock()
            _acquire(lock, 1)
            record[[WorkerField.STATE, WorkerField.LOCK, WorkerField.POOL]] = (
                WorkerState.IDLE,
                lock,
                self._address,
            )
            start = map(_start_thread, [self._library.address("serve")], [address_of(record)])
            # One call of C code starts and lists it, or an interrupt could give a record two.
            self._threads.extend(filter(_NO_THREAD.__ne__, start))
            if len(self._threads) == number:
                return


_pool: ThreadPool | None = None


def shared_pool(
    library: jit.Library | None = None, kernels: KernelCache | None = None
) -> ThreadPool:
    """A program from the cache brings the pool's code along."""
    global _pool
    if not _pool:
        library = library or _generated(kernels)
        with jit.lock:
            _pool = _pool or ThreadPool(library)
    return _pool


def _generated(kernels: KernelCache | None) -> jit.Library:
    # Imported here, because a start from the cache does not need it.
    from plait.backends.cpu.machine_code import object_code

    target = host_targets()[-1]
    functions = dispatch.functions(target)
    return jit.Library(object_code(functions.items(), target, kernels), functions)


@cache
def openmp_entry() -> int:
    """What starts a team in the OpenMP runtime that the process has loaded, or zero without one.

    GNU's, LLVM's and Intel's runtimes all have it.
    """
    process = None if sys.platform == "win32" else ctypes.CDLL(None)
    return _function_address(getattr(process, "GOMP_parallel", None))


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def _function_address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0
