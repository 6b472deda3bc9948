"""Decides where each buffer lives: with the caller, among the weights, or in the arena."""

from __future__ import annotations

from dataclasses import dataclass

from plait.backends.cpu.memory import address_of
from plait.backends.cpu.shapes import Buffer, Schedule, Step
from plait.ir import Array, Dim, Sizes
from plait.plan.memory import ALIGNMENT, ArenaPlanner, Lifetime

# The indices of a frame's base addresses. The inputs follow, and then the outputs.
ABSOLUTE, ARENA, EXTERNAL = range(3)


@dataclass(frozen=True)
class Home:
    base: int
    place: int = 0  # A constant's address, or the number of a slot in the arena.


class Storage:
    def __init__(self, schedule: Schedule) -> None:
        external = [*schedule.inputs, *(tensor.buffer for tensor in schedule.outputs)]
        self.base_count = EXTERNAL + len(external)
        self._constants: list[Array] = []
        self._slot_sizes: list[Dim] = []
        self.homes = {buffer: Home(EXTERNAL + i) for i, buffer in enumerate(external)}

        last_use = {x.buffer: i for i, step in enumerate(schedule.steps) for x in step.operands}
        lifetimes: list[Lifetime] = []
        for number, step in enumerate(schedule.steps):
            for buffer in (operand.buffer for operand in reversed(step.operands)):
                if buffer in self.homes:
                    continue
                if buffer.data is not None:
                    self.homes[buffer] = Home(ABSOLUTE, self._keep(buffer.data, schedule))
                elif buffer is step.operands[0].buffer and (
                    spent := self._spent(step, number, last_use)
                ):
                    home = self.homes[buffer] = self.homes[spent]
                    lifetimes[home.place] = lifetimes[home.place]._replace(last=last_use[buffer])
                else:
                    self.homes[buffer] = Home(ARENA, len(lifetimes))
                    lifetimes.append(Lifetime(number, last_use[buffer]))
                    self._slot_sizes.append(buffer.size)
        self._planner = ArenaPlanner(lifetimes)

    def _keep(self, data: Array, schedule: Schedule) -> int:
        if address_of(data) % ALIGNMENT:
            data, unaligned = schedule.weights.allocate(len(data)), data
            data[:] = unaligned
        self._constants.append(data)
        return address_of(data)

    def _spent(self, step: Step, number: int, last_use: dict[Buffer, int]) -> Buffer | None:
        """An operand's buffer that the result may overwrite, element by element."""
        out = step.operands[0]
        if step.pointwise_from is None or not out.fills_buffer:
            return None
        aligned = [
            position >= step.pointwise_from and (x.layout, x.offset) == (out.layout, 0)
            for position, x in enumerate(step.operands)
        ]
        blocked = {x.buffer for x, safe in zip(step.operands, aligned, strict=True) if not safe}
        for buffer in (x.buffer for x in step.operands if x.buffer not in blocked):
            fits = self.homes[buffer].base == ARENA and buffer.size == out.buffer.size
            if fits and last_use[buffer] == number:
                return buffer
        return None

    def place(self, sizes: Sizes) -> tuple[list[int], int]:
        """The offset of each slot, and the size of the arena."""
        return self._planner.place([sizes(size) for size in self._slot_sizes])
