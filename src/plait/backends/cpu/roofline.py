"""Measures what this machine can do at best: multiply-adds in registers, and reads from memory."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from plait.backends.cpu.dsl import Expr, Function, View
from plait.backends.cpu.jit import Library
from plait.backends.cpu.machine_code import object_code
from plait.backends.cpu.target import Target
from plait.backends.protocol import Roofline
from plait.ir import F32, Array
from plait.support.host_memory import address_of, allocate
from plait.support.interrupts import shielded

# Enough independent sums to hide the latency of any CPU's multiply-add.
_CHAINS = 12
_ITERATIONS = 4_000_000
# More than most last-level caches hold.
_MEMORY_BYTES = 256 << 20
_REPEATS = 5


@cache
def measure_roofline(target: Target, threads: int) -> Roofline:
    memory = allocate(_MEMORY_BYTES).view(F32)
    memory[:] = 0.5
    share = len(memory) // threads // (_CHAINS * target.lanes) * (_CHAINS * target.lanes)
    seconds = min(_timings(_read, target, memory[: threads * share].reshape(threads, -1), share))
    return Roofline(measure_flops(target, threads, min), threads * share * F32.itemsize / seconds)


def measure_flops(
    target: Target, threads: int, pick: Callable[[Sequence[float]], float] = statistics.median
) -> float:
    operands = np.full((threads, 2 * _CHAINS * target.lanes), 0.5, F32)
    seconds = pick(_timings(_multiply, target, operands, _ITERATIONS))
    return threads * _ITERATIONS * _CHAINS * target.lanes * 2 / seconds


def _timings(
    body: Callable[[Function, Expr, Expr], None], target: Target, rows: Array, count: int
) -> list[float]:
    """Of a thread on each row."""
    f, times = Function(target, 2), []
    body(f, *f.parameters)
    library = Library(object_code([("body", f.finish())], target), ["body"])
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("body"))

    def measure() -> None:
        with ThreadPoolExecutor(len(rows)) as pool:
            for _ in range(_REPEATS):
                began = time.perf_counter()
                list(pool.map(kernel, map(address_of, rows), [count] * len(rows)))
                times.append(time.perf_counter() - began)

    shielded(measure)
    return times


def _multiply(f: Function, address: Expr, iterations: Expr) -> None:
    floats = View.of(address, F32)
    factor = floats.vector(_CHAINS * f.lanes)
    sums = [f.variable(floats.vector(i * f.lanes)) for i in range(_CHAINS)]
    for _ in f.range(iterations):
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
