"""The memory of the tensors that pass from one compiled cluster to another."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.backends.device import HOST
from plait.ir import Array, Dim, DType, Sizes, TensorType, dims
from plait.runtime.lru import Lru
from plait.runtime.sizes import Symbols
from plait.runtime.vm.plan import Cluster, Plan
from plait.runtime.vm.steps import Slots
from plait.support import memory_planner
from plait.support.host_memory import Blocks, allocate
from plait.support.limits import require_memory


class _Tensor(NamedTuple):
    slot: int
    type: TensorType
    whole: int  # The slot of the concatenation that it is written into, or its own.
    start: Dim  # In bytes.


class _Placed(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    dtype: DType
    offset: int


class ArenaLayout(NamedTuple):
    size: int = 0
    live: int = 0  # The most of it that is in use at once, with the tasks in their planned order.
    tensors: tuple[_Placed, ...] = ()
    # Concatenations that outlive the call, and so lie outside it. Each is followed by its parts.
    outside: tuple[list[_Placed], ...] = ()


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = allocate(size)
        self.layout: ArenaLayout | None = None
        self.views: list[tuple[int, Array]] = []


class Arena:
    def __init__(self, plan: Plan, in_order: bool) -> None:
        """Unless the tasks run `in_order`, tensors share memory only if no order could matter."""
        uses = _Uses(plan)
        self._tensors = list(uses.tensors())
        inside = [tensor for tensor in self._tensors if tensor.whole not in uses.escaping]
        self._wholes = list(dict.fromkeys(tensor.whole for tensor in inside))
        numbers = {whole: number for number, whole in enumerate(self._wholes)}
        owners = [numbers[tensor.whole] for tensor in inside]
        users = [uses.tasks[tensor.slot] for tensor in inside]
        lifetimes = [memory_planner.Lifetime(tasks[0], max(tasks)) for tasks in users]
        conflicts = (
            memory_planner.conflicts_in_sequence(lifetimes)
            if in_order
            else memory_planner.conflicts_in_any_order(users, [task.after for task in plan.tasks])
        )
        # A concatenation is in use whenever one of its parts is.
        self._planner = memory_planner.ArenaPlanner(
            len(numbers),
            ((owners[a], owners[b]) for a, b in conflicts if a == b or owners[a] != owners[b]),
        )
        spans: dict[int, list[int]] = defaultdict(list)
        for owner, lifetime in zip(owners, lifetimes, strict=True):
            spans[owner] += lifetime
        self._lifetimes = [memory_planner.Lifetime(min(ends), max(ends)) for ends in spans.values()]
        self._symbols = sorted(set().union(*(_symbols(tensor.type) for tensor in self._tensors)))
        self._layouts: Lru[tuple[int, ...], ArenaLayout] = Lru()
        self._blocks = Blocks(_Block)
        self.give_back = self._blocks.give_back

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def layout(self, symbols: Symbols) -> ArenaLayout:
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
        for whole, *parts in layout.outside:
            if slots[whole.slot] is None:
                slots[whole.slot] = np.empty(whole.shape, whole.dtype)
            content = slots[whole.slot].reshape(-1).view(np.uint8)
            for slot, shape, dtype, offset in parts:
                slots[slot] = np.ndarray(shape, dtype, content, offset)
        return loan

    def _lay_out(self, values: tuple[int, ...]) -> ArenaLayout:
        sizes = Sizes(dict(zip(self._symbols, values, strict=True)))
        # Sizes that make no sense are left to the segment, whose error names the node.
        try:
            types = {x.slot: x.type.with_shape(sizes.shape(x.type.shape)) for x in self._tensors}
        except ZeroDivisionError:
            return ArenaLayout()
        if any(type_.is_too_large for type_ in types.values()):
            return ArenaLayout()
        shapes = {slot: dims.known(type_.shape) for slot, type_ in types.items()}
        needed = [math.prod(shapes[slot]) * types[slot].dtype.itemsize for slot in self._wholes]
        places, size = self._planner.place(needed)
        offsets = dict(zip(self._wholes, places, strict=True))
        inside: list[_Placed] = []
        outside: dict[int, list[_Placed]] = defaultdict(list)
        for slot, type_, whole, start in self._tensors:
            placed = _Placed(slot, shapes[slot], type_.dtype, offsets.get(whole, 0) + sizes(start))
            (inside if whole in offsets else outside[whole]).append(placed)
        kept = sum(math.prod(shapes[slot]) * types[slot].dtype.itemsize for slot in outside)
        require_memory(size + kept, "the tensors between clusters")
        live = memory_planner.peak_of_live(self._lifetimes, needed)
        return ArenaLayout(size, live, tuple(inside), tuple(outside.values()))


class _Uses:
    """Which tasks use each slot, directly or through a view, and which slots might be kept."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.tasks: dict[int, list[int]] = defaultdict(list)
        self.escaping = set(plan.results)
        self._joins: dict[int, tuple[int, ...]] = {}
        viewed: dict[int, int] = {}
        for number, task in enumerate(plan.tasks):
            used = task.writes + tuple(viewed.get(slot, slot) for slot in task.reads)
            match task.work:
                case Cluster(backend=None, nodes=(node,)) if isinstance(node.op, ops.Slice):
                    viewed[used[0]] = used[1]
                    self.escaping.add(used[0])
                case Cluster(backend=None, nodes=(node,)) if isinstance(node.op, ops.Concat):
                    self._joins[used[0]] = task.reads
                case Cluster(backend=backend) if backend:
                    pass
                case _:
                    self.escaping.update(used)
            for slot in used:
                self.tasks[slot].append(number)

    def tensors(self) -> Iterator[_Tensor]:
        """Those whose sizes are known on entry, and whose memory can be chosen beforehand."""
        definers = (value.op for value in self._plan.graph.definitions)
        late = {name for op in definers if isinstance(op, ops.host.HostOp) for name in op.defines}
        types = {
            slot: value.type
            for slot, (value, device) in enumerate(self._plan.slots)
            if value.node and device is HOST and not value.dtype.hasobject
            if late.isdisjoint(_symbols(value.type))
        }
        free = types.keys() - self.escaping - self._joins.keys()
        for whole, parts in self._joins.items():
            if whole in types and all(part in types for part in parts):
                yield _Tensor(whole, types[whole], whole, 0)
                sizes = (types[part].size * types[part].dtype.itemsize for part in parts)
                for part, start in zip(parts, accumulate(sizes, initial=0), strict=False):
                    if part in free:
                        free.remove(part)
                        yield _Tensor(part, types[part], whole, start)
        yield from (_Tensor(slot, types[slot], slot, 0) for slot in sorted(free))


def _symbols(type_: TensorType) -> set[str]:
    return set().union(*map(dims.symbols, type_.shape))
