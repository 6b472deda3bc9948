"""What is measured of a running stage, and the settings that the tuner gives it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import Any, TypeVar

T = TypeVar("T")


class _Accounted(threading.local):
    """This thread's wall and CPU time that some stage has had, and so no stage around it has."""

    def __init__(self) -> None:
        self.seconds = [0.0, 0.0]


_accounted = _Accounted()


def discount(wall: float, cpu: float = 0) -> None:
    """Leave time out of whichever stage this thread is being timed for."""
    seconds = _accounted.seconds
    seconds[0] += wall
    seconds[1] += cpu


@dataclass(frozen=True)
class Knobs:
    """What may be set for a stage that can work in the background. None is for the tuner to set."""

    threads: int | None  # With zero, the consumer's thread does the work.
    most_threads: int
    buffer: int | None = None  # Elements beside those that are being worked on.
    cores: float = 0  # What each call keeps busy, if the stage knows better than a clock.
    is_remote: bool = False  # Whether it computes in other processes.


class StageNode:
    """All the openings of one stage share it: one for each epoch, say."""

    def __init__(self, label: str, knobs: Knobs | None, alarm: Callable[[], None]) -> None:
        self.label, self.knobs, self._alarm = label, knobs, alarm
        self.threads = (knobs and knobs.threads) or 0
        self.buffer = knobs.buffer if knobs and knobs.buffer is not None else 1
        self.input: StageNode | None = None
        self.inner: dict[Hashable, StageNode] = {}  # The datasets that its function returns.
        self.ratio: float | None = None  # Elements consumed for each one made, if that is fixed.
        self.made = self.delivered = 0
        self.wall = self.cpu = self.remote_cpu = 0.0
        self.least_idle = math.inf  # Of any one element, since the tuner last looked.
        self.size = 0.0  # Of a recent large element.
        self.source_size = 0.0  # Of the input from which such a one was made, if that is known.
        self.is_held_by_gil = False
        self.is_unseeded = False  # Whether it has given an order that no other process has.
        self.changed_at = 0, 0.0, 0.0  # The totals before the last element that was unusual.
        # Recent times outside this band wake the tuner.
        self.usual, self._recent = (0.0, math.inf), 0.0

    def timed(self, function: Callable[[Any], T], argument: Any) -> T:
        """Make one element. The time of the stages that are called meanwhile is theirs."""
        seconds = _accounted.seconds
        wall, cpu = perf_counter() - seconds[0], thread_time() - seconds[1]
        result = function(argument)
        wall, cpu = perf_counter() - seconds[0] - wall, thread_time() - seconds[1] - cpu
        seconds[0] += wall
        seconds[1] += cpu
        self.made += 1
        self.wall += wall
        self.cpu += cpu
        if wall - cpu < self.least_idle:
            self.least_idle = wall - cpu
        self._recent = recent = self._recent + (wall - self._recent) / 4
        if not self.usual[0] <= recent <= self.usual[1]:
            self.usual, self.least_idle = (0.0, math.inf), wall - cpu
            self.changed_at = self.made - 1, self.wall - wall, self.cpu - cpu
            self._alarm()
        return result

    def note_size(self, size: int) -> None:
        self.size = _recent(self.size, size)

    def note_source_size(self, size: int) -> None:
        self.source_size = _recent(self.source_size, size)

    @property
    def footprint(self) -> float:
        """What an element that is being worked on holds: first its input, and then its result."""
        return max(self.size, self.input.size if self.input else 0)

    @property
    def expected_size(self) -> float:
        """The footprint of the next element. An input that has grown foretells a larger result."""
        growth = self.input.size / self.source_size if self.input and self.source_size else 0
        return max(self.footprint, self.size * growth)

    def children(self) -> list[StageNode]:
        return [*filter(None, [self.input]), *self.inner.copy().values()]

    def tree(self) -> Iterator[StageNode]:
        """Each after those that feed it."""
        for child in self.children():
            yield from child.tree()
        yield self


def _recent(size: float, latest: int) -> float:
    """Growth counts at once, and shrinking by degrees."""
    return max(latest, size + (latest - size) / 8)
