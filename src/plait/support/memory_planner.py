"""Places buffers in one arena, so that those that may be alive at the same time do not overlap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

ALIGNMENT = 64

# With more buffers alive than this, the longest-lived gets memory of its own. That keeps the number
# of conflicts linear in the number of buffers.
CROWD = 128

# Two buffers, by number, that may be alive at once. One paired with itself shares with none.
Conflict: TypeAlias = tuple[int, int]


class Lifetime(NamedTuple):
    """The first and the last step that touch a buffer."""

    first: int
    last: int


def conflicts_in_sequence(lifetimes: Sequence[Lifetime]) -> Iterator[Conflict]:
    alive: list[int] = []
    for index in sorted(range(len(lifetimes)), key=lifetimes.__getitem__):
        alive = [other for other in alive if lifetimes[other].last >= lifetimes[index].first]
        yield from ((other, index) for other in alive)
        alive.append(index)
        if len(alive) > CROWD:
            alive.remove(loner := max(alive, key=lambda other: lifetimes[other].last))
            yield loner, loner


def conflicts_in_any_order(
    users: Sequence[Sequence[int]], after: Sequence[Sequence[int]]
) -> Iterator[Conflict]:
    """`users` are each buffer's tasks, the writer first. Each task comes `after` some earlier ones.

    A task may take a buffer's memory only if it waits for all of that buffer's users. Sets of
    tasks and of buffers are the bits of integers.
    """
    written_by = defaultdict(list)
    for buffer, tasks in enumerate(users):
        written_by[tasks[0]].append(buffer)
    ancestors, dead, born = [0] * len(after), [0] * len(after), 0
    for task, earlier in enumerate(after):
        for other in earlier:
            ancestors[task] |= ancestors[other] | 1 << other
            dead[task] |= dead[other]
        alive = []
        for buffer in _members(born & ~dead[task]):
            if all(ancestors[task] >> user & 1 for user in users[buffer]):
                dead[task] |= 1 << buffer
            else:
                alive.append(buffer)
        for buffer in written_by[task]:
            yield from ((other, buffer) for other in alive)
            alive.append(buffer)
            born |= 1 << buffer
            if len(alive) > CROWD:
                alive.remove(loner := max(alive, key=lambda other: users[other][-1]))
                born ^= 1 << loner
                yield loner, loner


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (highest := bits.bit_length() - 1)
        bits ^= 1 << highest


def peak_of_live(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> int:
    """The most bytes in use at any step, which no placement can beat."""
    changes = [(first, size) for (first, _), size in zip(lifetimes, sizes, strict=True)]
    changes += [(last + 1, -size) for (_, last), size in zip(lifetimes, sizes, strict=True)]
    return max(accumulate(size for _, size in sorted(changes)), default=0)


class ArenaPlanner:
    """Takes the conflicts once per model, which leaves little to do for each signature."""

    def __init__(self, count: int, conflicts: Iterable[Conflict]) -> None:
        self._conflicts: list[list[int]] = [[] for _ in range(count)]
        self._last: tuple[list[int], tuple[list[int], int]] | None = None
        self._loners: set[int] = set()
        for a, b in conflicts:
            self._conflicts[a].append(b)
            self._conflicts[b].append(a)
            if a == b:
                self._loners.add(a)

    def place(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """Each buffer's offset, and the arena's size. The largest go first, each lowest it fits."""
        if last := self._last:
            pairs = {(room, aligned(size)) for room, size in set(zip(last[0], sizes, strict=True))}
            if all(size <= room <= _roomy(size) for room, size in pairs):
                return last[1]
        padded = [aligned(size) for size in sizes]
        # A KV cache grows at each call, so it gets room for the next few.
        if last and all(size <= _roomy(room) and room <= _roomy(size) for room, size in pairs):
            padded = [
                n if n == room else _roomy(n) for room, n in zip(last[0], padded, strict=True)
            ]
        last = self._last = padded, self._place(padded)
        return last[1]

    def _place(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        spans: dict[int, tuple[int, int]] = {}
        sharers = (index for index in range(len(sizes)) if index not in self._loners)
        for index in sorted(sharers, key=lambda index: -sizes[index]):
            size, offset = sizes[index], 0
            for start, end in sorted(spans[i] for i in self._conflicts[index] if i in spans):
                if offset + size <= start:
                    break
                offset = max(offset, end)
            spans[index] = offset, offset + size
        top = max((end for _, end in spans.values()), default=0)
        for index in self._loners:
            spans[index] = top, (top := top + sizes[index])
        return [spans[index][0] for index in range(len(sizes))], top


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _roomy(size: int) -> int:
    return aligned(size + size // 8)
