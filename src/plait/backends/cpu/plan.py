"""The table that native code walks: a cluster's steps, bound to one set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from plait.backends.cpu.dispatch import WORD, Frame, Plan, Step
from plait.backends.cpu.dsl import LINE, Traced
from plait.backends.cpu.storage import ARENA, Home
from plait.backends.protocol import bad_input
from plait.errors import InputError
from plait.ir import Array, Dim, Sizes, Sources
from plait.plan.memory import aligned

# Sharing a step costs about a microsecond, and each claim of items a little.
_SHARED_STEP_CYCLES = 10_000
_CLAIM_CYCLES = 4_000
_CLAIMS_PER_LANE = 16
# A call can pause only between spans, so none takes much longer than this for each thread.
_SPAN_CYCLES = 30_000_000
_STEP_OVERHEAD_CYCLES = 20

Fault = Callable[[int, int], Exception]


@dataclass(frozen=True)
class Launch:
    """A step, without its buffers: some hold weights that have been packed since."""

    address: int
    kernel: Traced
    result_size: Dim
    operands: tuple[tuple[Home, Dim], ...]  # With byte offsets.
    sources: Sources

    def error(self, a: int, b: int) -> Exception:
        assert self.kernel.fault
        return bad_input(self.sources, self.kernel.fault(a, b))


@dataclass(frozen=True)
class BoundPlan:
    table: Array
    lanes: int
    arena: int  # Where in the frame it starts.
    faults: Sequence[Fault]  # For each step.


class PlanWriter:
    """Takes a schedule's steps in order. Those with nothing to do leave no trace."""

    def __init__(self, sizes: Sizes, offsets: Sequence[int], threads: int) -> None:
        self._sizes, self._offsets, self._threads = sizes, offsets, threads
        self._steps: list[list[int]] = []
        self._arguments: list[int] = []
        self._faults: list[Fault] = []
        self._scratch = LINE

    @property
    def position(self) -> int:
        return len(self._steps)

    def launch(self, launch: Launch) -> None:
        sizes, kernel, start = self._sizes, launch.kernel, len(self._arguments)
        if not sizes(launch.result_size):
            return
        for home, offset in launch.operands:
            place = self._offsets[home.place] if home.base == ARENA else home.place
            self._arguments += home.base, place + sizes(offset)
        self._arguments += map(sizes, kernel.dims)
        self._scratch = max(self._scratch, sizes(kernel.scratch_bytes))
        items, cycles, threads = (
            sizes(kernel.items),
            max(sizes(kernel.item_cycles), 1),
            self._threads,
        )
        piece = max(_SPAN_CYCLES // cycles, 4) * threads
        for first in range(0, items, piece):
            count, grain = min(items - first, piece), 0
            if threads > 1 and count > 1 and count * cycles >= _SHARED_STEP_CYCLES:
                grain = max(_CLAIM_CYCLES // cycles, count // (threads * _CLAIMS_PER_LANE), 1)
            total = min(count * cycles + _STEP_OVERHEAD_CYCLES, 2**62)
            self._steps.append([launch.address, start, first, count, grain, total, 0, 0])
            self._faults.append(launch.error)

    def trap(self, address: int, message: str) -> None:
        self._steps.append([address, 0, 0, 1, 0, 0, 0, 0])
        self._faults.append(partial(_refusal, message))

    def finish(self, jumps: Mapping[int, int], base_count: int) -> BoundPlan:
        steps = self._steps
        for origin, target in jumps.items():
            steps[origin][Step.TARGET] = target
        longest = self._mark_spans({*jumps, *jumps.values()})
        lanes = self._threads if longest else 1
        counters = aligned((Frame.BASES + base_count) * WORD)
        counter_row = aligned(longest * WORD) + LINE
        scratch = counters + (lanes + 1) * counter_row
        table = [len(steps), lanes, counters // WORD, counter_row // WORD, scratch, self._scratch]
        first_argument = Plan.STEPS + len(steps) * Step.SIZE
        for step in steps:
            step[Step.ARGUMENTS] += first_argument
            table += step
        arena = scratch + lanes * self._scratch
        return BoundPlan(np.array(table + self._arguments, np.int64), lanes, arena, self._faults)

    def _mark_spans(self, boundaries: set[int]) -> int:
        """Join shared steps, and what lies between them, and give the longest span's length."""
        start, longest, cycles = None, 0, 0
        for number, step in enumerate(self._steps):
            if number in boundaries or cycles > _SPAN_CYCLES * self._threads:
                start, cycles = None, 0
            if start is None and not step[Step.GRAIN]:
                continue
            start = number if start is None else start
            cycles += step[Step.CYCLES]
            if step[Step.GRAIN]:
                head = self._steps[start]
                head[Step.SPAN], head[Step.CYCLES] = number - start + 1, cycles
                longest = max(longest, head[Step.SPAN])
        return longest


def _refusal(message: str, *details: int) -> Exception:
    return InputError(message)
