"""Aligned memory for weights and arenas."""

from __future__ import annotations

import numpy as np

from plait.ir import Array
from plait.plan.memory import ALIGNMENT, aligned

_HUGE_PAGE = 2 << 20


def address_of(array: Array) -> int:
    return array.ctypes.data


def allocate(size: int) -> Array:
    """Uninitialised bytes. NumPy asks Linux for huge pages under any block of 4 MB or more."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else ALIGNMENT
    block = np.empty(-(-size // alignment) * alignment + alignment, np.uint8)
    start = -address_of(block) % alignment
    return block[start : start + size]


class Weights:
    """Lays constants end to end in the order of their use, for the TLB and the prefetchers."""

    def __init__(self) -> None:
        self._free = allocate(0)
        self._total = 0

    def allocate(self, size: int) -> Array:
        self._total += size
        if size > len(self._free):
            self._free = allocate(max(size, min(4 * self._total, 32 * _HUGE_PAGE)))
        block, self._free = self._free[:size], self._free[aligned(size) :]
        return block
