"""Reads what the stamps of a profiled plan have recorded."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import numpy as np

from plait.backends.cpu.dispatch import StampField
from plait.ir import Array


class Stopwatch:
    def __init__(self, launches: Array, ticks: Callable[[], int]) -> None:
        """`launches` has, for each step of the plan, the launch that it is or is a piece of."""
        self._launches, self._ticks = launches, ticks
        self.record = np.zeros((len(launches) + 2, StampField.SIZE), np.int64)
        # The first stamp ends the time of the last row, which belongs to no step.
        self.record[0, StampField.RUNS] = len(launches) + 1
        self._start = time.perf_counter(), ticks()

    def readings(self) -> Iterator[tuple[int, int, float, float]]:
        """For each launch that ran: its number, its runs, its first start, and all its seconds."""
        start, first_tick = self._start
        tick = (time.perf_counter() - start) / max(self._ticks() - first_tick, 1)
        launches, firsts = np.unique(self._launches, return_index=True)
        rows = self.record[1:-1]
        spent = np.bincount(self._launches, rows[:, StampField.TICKS])
        for launch, row in zip(launches.tolist(), rows[firsts].tolist(), strict=True):
            if runs := row[StampField.RUNS]:
                began = start + (row[StampField.FIRST_TICK] - first_tick) * tick
                yield launch, runs, began, float(spent[launch]) * tick
