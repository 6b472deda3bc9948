"""The memory of the tensors that pass from one compiled cluster to another."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait.backends.device import HOST
from plait.backends.memory import Blocks, allocate
from plait.ir import Array, DType, Sizes, TensorType, dims
from plait.ir.types import MAX_FOOTPRINT
from plait.ops.host import HostOp
from plait.plan import memory
from plait.plan.partition import Cluster
from plait.plan.tasks import Plan
from plait.runtime.cache import Lru
from plait.runtime.sizes import Symbols
from plait.runtime.steps import Slots


class Layout(NamedTuple):
    size: int
    live: int  # The most of it that is in use at once, with the tasks in their planned order.
    tensors: list[tuple[int, tuple[int, ...], DType, int]]  # Slot, shape, type and offset.


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = allocate(size)
        self.layout: Layout | None = None
        self.views: list[tuple[int, Array]] = []


class Arena:
    def __init__(self, plan: Plan, in_order: bool) -> None:
        """Unless the tasks run `in_order`, tensors share memory only if no order could matter."""
        buffers = list(_buffers(plan))
        self._tensors = [(slot, type_) for slot, type_, _ in buffers]
        users = [tasks for _, _, tasks in buffers]
        self._lifetimes = [memory.Lifetime(tasks[0], tasks[-1]) for tasks in users]
        self._planner = memory.ArenaPlanner(
            len(users),
            memory.conflicts_in_sequence(self._lifetimes)
            if in_order
            else memory.conflicts_in_any_order(users, [task.after for task in plan.tasks]),
        )
        self._symbols = sorted(set().union(*(_symbols(type_) for _, type_ in self._tensors)))
        self._layouts: Lru[tuple[int, ...], Layout] = Lru()
        self._blocks = Blocks(_Block)
        self.give_back = self._blocks.give_back

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def layout(self, symbols: Symbols) -> Layout:
        return self._layouts.get(tuple([symbols[name] for name in self._symbols]), self._lay_out)

    def lend(self, slots: Slots, symbols: Symbols) -> tuple[int, _Block]:
        """Fill the slots of its tensors, and return what is to be given back."""
        layout = self.layout(symbols)
        _, block = loan = self._blocks.borrow(layout.size)
        if block.layout is not layout:
            block.layout = layout
            block.views = [
                (slot, np.ndarray(shape, dtype, block.memory, offset))
                for slot, shape, dtype, offset in layout.tensors
            ]
        for slot, view in block.views:
            slots[slot] = view
        return loan

    def _lay_out(self, values: tuple[int, ...]) -> Layout:
        sizes = Sizes(dict(zip(self._symbols, values, strict=True)))
        # Sizes that make no sense are left to the segment, whose error names the node.
        try:
            types = [type_.with_shape(sizes.shape(type_.shape)) for _, type_ in self._tensors]
        except ZeroDivisionError:
            return Layout(0, 0, [])
        if any(type_.footprint > MAX_FOOTPRINT for type_ in types):
            return Layout(0, 0, [])
        shapes = [dims.known(type_.shape) for type_ in types]
        needed = [math.prod(s) * t.dtype.itemsize for s, t in zip(shapes, types, strict=True)]
        offsets, size = self._planner.place(needed)
        places = zip(self._tensors, shapes, offsets, strict=True)
        tensors = [(slot, shape, type_.dtype, offset) for (slot, type_), shape, offset in places]
        return Layout(size, memory.peak_of_live(self._lifetimes, needed), tensors)


def _buffers(plan: Plan) -> Iterator[tuple[int, TensorType, list[int]]]:
    """The slots that qualify, with their types and the tasks that use them.

    Their sizes are known on entry, and only backends see them. Anything else might keep one.
    """
    users: dict[int, list[int]] = {}
    escaping = set(plan.results)
    for number, task in enumerate(plan.tasks):
        for slot in task.writes + task.reads:
            users.setdefault(slot, []).append(number)
        if not (isinstance(task.work, Cluster) and task.work.backend):
            escaping.update(task.writes + task.reads)
    definers = (value.op for value in plan.graph.definitions)
    late = {name for op in definers if isinstance(op, HostOp) for name in op.defines}
    for (value, device), slot in plan.slots.items():
        plain = value.node and device is HOST and not value.dtype.hasobject
        if plain and slot not in escaping and late.isdisjoint(_symbols(value.type)):
            yield slot, value.type, users[slot]


def _symbols(type_: TensorType) -> set[str]:
    return set().union(*map(dims.symbols, type_.shape))
