"""Decides where each buffer lives: with the caller, among the weights, or in the arena."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from plait.ir import Array, Dim, Sizes
from plait.support.host_memory import address_of
from plait.support.memory_planner import (
    ALIGNMENT,
    ArenaPlanner,
    Lifetime,
    conflicts_in_sequence,
    peak_of_live,
)

if TYPE_CHECKING:
    from plait.backends.cpu.lowering import Buffer, KernelCall, Schedule

# The indices of a frame's base addresses. The inputs follow, and then the outputs.
ABSOLUTE, ARENA, EXTERNAL = range(3)


@dataclass(frozen=True)
class Home:
    base: int
    place: int = 0  # The number of a constant, or of a slot in the arena.


class Storage:
    def __init__(self, schedule: Schedule) -> None:
        external = [*schedule.inputs, *(tensor.buffer for tensor in schedule.outputs)]
        self.base_count = EXTERNAL + len(external)
        self.result_bytes = sum(tensor.buffer.size for tensor in schedule.outputs)
        self.constants: list[Array] = []
        self._slot_sizes: list[Dim] = []
        self._slots: list[Lifetime] = []

        homes = {buffer: Home(EXTERNAL + i) for i, buffer in enumerate(external)}
        lifetimes = _lifetimes(schedule)
        for number, step in enumerate(schedule.steps):
            for buffer in (operand.buffer for operand in reversed(step.operands)):
                if buffer in homes:
                    continue
                if buffer.data is not None:
                    homes[buffer] = Home(ABSOLUTE, self._keep(buffer.data, schedule))
                    continue
                spent = (x for x in _overwritable(step, buffer) if lifetimes[x].last == number)
                if home := next((homes[x] for x in spent if homes[x].base == ARENA), None):
                    slot = self._slots[home.place]
                    self._slots[home.place] = Lifetime(slot.first, lifetimes[buffer].last)
                else:
                    home = Home(ARENA, len(self._slots))
                    self._slots.append(lifetimes[buffer])
                    self._slot_sizes.append(buffer.size)
                homes[buffer] = home
        # For each step, the home of each operand.
        self.homes = [[homes[x.buffer] for x in step.operands] for step in schedule.steps]
        self._planner = ArenaPlanner(len(self._slots), conflicts_in_sequence(self._slots))

    def _keep(self, data: Array, schedule: Schedule) -> int:
        if address_of(data) % ALIGNMENT:
            data, unaligned = schedule.weights.allocate(len(data)), data
            data[:] = unaligned
        self.constants.append(data)
        return len(self.constants) - 1

    def slot_of(self, home: Home) -> int:
        """Where a home's offset is among those that `place` gives. The last is zero."""
        return {ARENA: home.place, ABSOLUTE: len(self._slots) + home.place}.get(home.base, -1)

    def sizes_within(self, steps: range) -> set[Dim]:
        """The sizes of the slots that only these steps use."""
        slots = zip(self._slot_sizes, self._slots, strict=True)
        return {size for size, (first, last) in slots if first in steps and last in steps}

    def place(self, sizes: Sizes, skipped: Sequence[range] = ()) -> tuple[list[int], int]:
        """The homes' offsets, and the size of the arena, if the `skipped` steps never run."""
        offsets, size = self._planner.place(self._needed(sizes, skipped))
        return [*offsets, *self._addresses, 0], size

    @cached_property
    def _addresses(self) -> list[int]:
        """Not found until a call, since the constants may come from the cache."""
        return list(map(address_of, self.constants))

    def live_bytes(self, sizes: Sizes, skipped: Sequence[range] = ()) -> int:
        return peak_of_live(self._slots, self._needed(sizes, skipped))

    def _needed(self, sizes: Sizes, skipped: Sequence[range]) -> list[int]:
        if not skipped:
            distinct, picks = self._distinct_sizes
            return list(map(sizes.shape(distinct).__getitem__, picks))
        return [
            0 if any(first in steps and last in steps for steps in skipped) else sizes(size)
            for size, (first, last) in zip(self._slot_sizes, self._slots, strict=True)
        ]

    @cached_property
    def _distinct_sizes(self) -> tuple[tuple[Dim, ...], list[int]]:
        """With each slot's number among them. Layers repeat, so there are few."""
        numbers = {size: number for number, size in enumerate(dict.fromkeys(self._slot_sizes))}
        return tuple(numbers), [numbers[size] for size in self._slot_sizes]


def _lifetimes(schedule: Schedule) -> dict[Buffer, Lifetime]:
    lifetimes: dict[Buffer, Lifetime] = {}
    for number, step in enumerate(schedule.steps):
        for buffer in (operand.buffer for operand in step.operands):
            lifetimes[buffer] = Lifetime(lifetimes.get(buffer, (number,))[0], number)
    # What enters or leaves a loop's body lasts through all of it, and past its last step.
    for body in (region.steps for region in schedule.regions if region.repeats):
        for buffer in {x.buffer for number in body for x in schedule.steps[number].operands}:
            first, last = lifetimes[buffer]
            if first not in body or last not in body:
                lifetimes[buffer] = Lifetime(min(first, body.start), max(last, body.stop))
    return lifetimes


def _overwritable(step: KernelCall, result: Buffer) -> list[Buffer]:
    """The operands' buffers that `result` could overwrite, element by element."""
    out = step.operands[0]
    if out.buffer is not result or step.pointwise_from is None or not out.fills_buffer:
        return []
    blocked = {
        x.buffer
        for position, x in enumerate(step.operands)
        if position < step.pointwise_from or replace(x, buffer=result) != out
    }
    return [
        x.buffer for x in step.operands if x.buffer not in blocked and x.buffer.size == result.size
    ]
