"""Places buffers in one arena, so that those alive at the same time do not overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 64


class Lifetime(NamedTuple):
    """The first and the last step that touch a buffer."""

    first: int
    last: int


class ArenaPlanner:
    """Finds the conflicts once per model, which leaves little to do for each signature."""

    def __init__(self, lifetimes: Sequence[Lifetime]) -> None:
        self._conflicts: list[list[int]] = [[] for _ in lifetimes]
        self._last: tuple[list[int], tuple[list[int], int]] | None = None
        alive: list[int] = []
        for index in sorted(range(len(lifetimes)), key=lifetimes.__getitem__):
            alive = [other for other in alive if lifetimes[other].last >= lifetimes[index].first]
            for other in alive:
                self._conflicts[index].append(other)
                self._conflicts[other].append(index)
            alive.append(index)

    def place(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """Each buffer's offset, and the arena's size. The largest go first, each lowest it fits."""
        # As a sequence grows by one, the aligned sizes are often those of the time before.
        padded, last = [aligned(size) for size in sizes], self._last
        if last is None or last[0] != padded:
            last = self._last = padded, self._place(padded)
        return last[1]

    def _place(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        spans: dict[int, tuple[int, int]] = {}
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            size, offset = sizes[index], 0
            for start, end in sorted(spans[i] for i in self._conflicts[index] if i in spans):
                if offset + size <= start:
                    break
                offset = max(offset, end)
            spans[index] = offset, offset + size
        offsets = [spans[index][0] for index in range(len(sizes))]
        return offsets, max((end for _, end in spans.values()), default=0)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
