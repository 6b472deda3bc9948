"""Measures what this machine can do at best: multiply-adds in registers, and reads from memory."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from plait.backends.cpu.dsl import Expr, Function, View
from plait.backends.cpu.jit import Library
from plait.backends.cpu.machine_code import object_code
from plait.backends.cpu.target import Target
from plait.backends.memory import address_of, allocate
from plait.backends.protocol import Ceiling
from plait.ir import F32

# Enough independent sums to hide the latency of any CPU's multiply-add.
_CHAINS = 12
_TRIPS = 4_000_000
# More than most last-level caches hold.
_MEMORY_BYTES = 256 << 20
_REPEATS = 5


@cache
def measure_ceiling(target: Target, threads: int) -> Ceiling:
    codes = {}
    for body in (_multiply, _read):
        f = Function(target, 2)
        body(f, *f.parameters)
        codes[body.__name__] = f.finish()
    library = Library(object_code(codes.items(), target), codes)
    multiply, read = (
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address(name))
        for name in codes
    )

    memory = allocate(_MEMORY_BYTES).view(F32)
    memory[:] = 0.5
    share = len(memory) // threads // (_CHAINS * target.lanes) * (_CHAINS * target.lanes)
    starts = [address_of(memory[i * share :]) for i in range(threads)]
    flops = threads * _TRIPS * _CHAINS * target.lanes * 2
    return Ceiling(
        flops / _best_seconds(multiply, starts, _TRIPS),
        threads * share * F32.itemsize / _best_seconds(read, starts, share),
    )


def _best_seconds(kernel: Callable[[int, int], None], starts: Sequence[int], count: int) -> float:
    times = []
    with ThreadPoolExecutor(len(starts)) as pool:
        for _ in range(_REPEATS):
            began = time.perf_counter()
            list(pool.map(kernel, starts, [count] * len(starts)))
            times.append(time.perf_counter() - began)
    return min(times)


def _multiply(f: Function, address: Expr, trips: Expr) -> None:
    floats = View.of(address, F32)
    factor = floats.vector(_CHAINS * f.lanes)
    sums = [f.variable(floats.vector(i * f.lanes)) for i in range(_CHAINS)]
    for _ in f.range(trips):
        for total in sums:
            total.value = f.fma(total.value, factor, factor)
    for i, total in enumerate(sums):
        floats.store(i * f.lanes, value=total.value)


def _read(f: Function, address: Expr, count: Expr) -> None:
    """Several streams at once, since one alone cannot keep the memory busy."""
    floats, stream = View.of(address, F32), count // _CHAINS
    sums = [f.variable(floats.vector(0)) for _ in range(_CHAINS)]
    for position in f.range(0, stream, f.lanes):
        for i, total in enumerate(sums):
            total.value += floats.vector(stream * i + position)
    for i, total in enumerate(sums):
        floats.store(i * f.lanes, value=total.value)
