"""What each stage costs at present, from what its node has recorded.

The hard part is telling a stage that waits for storage, which more threads help, from one that
waits for a core or for the GIL, which they harm. Both show as wall time without CPU time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.data.node import StageNode

# While the cores or the GIL are contended, the believed wait shrinks by this in each round.
_DOUBT = 0.7
# An old estimate weighs as much as this many new elements.
_INERTIA = 6
# Less than this is a hiccup, and no change of the workload.
_NOTICEABLE_SECONDS = 0.003


class Totals(NamedTuple):
    made: int = 0
    wall: float = 0
    cpu: float = 0


@dataclass
class Estimate:
    """The seconds are for each element that the stage makes."""

    cpu: float = 0
    idle: float = 0
    wall: float = 0  # As measured, with any contention.
    cores: float = 0  # That it has kept busy in the last round.
    slowdown: float = 0  # How much of a rise in its threads went into longer calls, in that round.
    _totals: Totals = field(default_factory=Totals)
    _threads: int = 1

    def update(self, node: StageNode, seconds: float, is_contended: bool) -> None:
        before, now = self._totals, Totals(node.made, node.wall, node.cpu)
        self._totals, self.cores, self.slowdown = now, (now.cpu - before.cpu) / seconds, 0
        before = max(before, Totals(*node.changed_at))  # What came before a change is of no use.
        if (count := now.made - before.made) <= 0:
            return
        wall, cpu = (now.wall - before.wall) / count, (now.cpu - before.cpu) / count
        least_idle, node.least_idle = max(node.least_idle, 0), math.inf
        threads = max(node.threads, 1)
        if threads >= 1.5 * self._threads and count >= 2 * threads and self.wall:
            self.slowdown = (wall / self.wall - 1) / (threads / self._threads - 1)
        self._threads = threads

        has_changed = not self.wall / 3 <= wall <= self.wall * 3
        weight = 1 if not before.made else max(count / (count + _INERTIA), 0.9 * has_changed)
        self.wall += weight * (wall - self.wall)
        self.cpu += weight * (cpu - self.cpu)
        idle = max(self.wall - self.cpu, 0)
        # The element that waited least has had the least contention added to its wait.
        self.idle = (
            min(idle, max(least_idle, _DOUBT * min(self.idle, idle))) if is_contended else idle
        )
        low = self.wall / 3 if self.wall > _NOTICEABLE_SECONDS else 0
        node.usual = low, 3 * self.wall + _NOTICEABLE_SECONDS


def consumed(node: StageNode, child: StageNode) -> float:
    """How many of the child's elements go into one of the node's."""
    if child is node.input and node.ratio is not None:
        return node.ratio
    return max(child.delivered, 1) / max(node.made, 1)
