"""Memory for weights."""

from __future__ import annotations

from plait.backends.memory import HUGE_PAGE, allocate
from plait.ir import Array
from plait.plan.memory import aligned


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
