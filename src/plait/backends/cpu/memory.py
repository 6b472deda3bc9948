"""Memory for weights."""

from __future__ import annotations

import numpy as np

from plait.ir import Array
from plait.support.host_memory import HUGE_PAGE, allocate
from plait.support.memory_planner import aligned
from plait.support.resources import allowed_threads
from plait.support.thread_map import thread_map

_SHARED_BYTES = 1 << 20


class Weights:
    """Lays constants end to end in the order of their use, for the TLB and the prefetchers."""

    def __init__(self) -> None:
        self._free = allocate(0)
        self._total = 0

    def allocate(self, size: int) -> Array:
        self._total += size
        if size > len(self._free):
            self._free = allocate(max(size, min(4 * self._total, 32 * HUGE_PAGE)))
        block, self._free = self._free[:size], self._free[aligned(size) :]
        return block


def pack(target: Array, source: Array) -> None:
    """A copy, in which threads share the work of a large one."""
    if target.nbytes < _SHARED_BYTES:
        target[...] = source
        return
    axis = max(range(target.ndim), key=lambda axis: target.strides[axis] * (target.shape[axis] > 1))
    count = min(allowed_threads(), target.nbytes * 2 // _SHARED_BYTES)
    parts = zip(*(np.array_split(x, count, axis) for x in (target, source)), strict=True)
    thread_map(lambda pair: np.copyto(*pair), parts, count)
