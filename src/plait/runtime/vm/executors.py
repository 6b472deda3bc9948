"""Three ways to walk one plan. Each empties a slot once its last reader has run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from heapq import heappop, heappush
from typing import TypeAlias

from plait.runtime.sizes import Symbols
from plait.runtime.task_group import TaskGroup
from plait.runtime.vm.plan import ranks
from plait.runtime.vm.steps import Segment, Slots, Step
from plait.support.call_context import CallContext
from plait.support.resources import allowed_threads

# A step's `run`, or the same under a profiler.
Run: TypeAlias = Callable[[Slots, Symbols, CallContext], None]


class Executor(ABC):
    name: str

    @abstractmethod
    def __init__(self, steps: Sequence[Step], kept: Collection[int]) -> None: ...

    @abstractmethod
    def walk(
        self, runs: Sequence[Run], slots: Slots, symbols: Symbols, context: CallContext
    ) -> None: ...


class Linear(Executor):
    """In the planned order."""

    name = "linear"

    def __init__(self, steps: Sequence[Step], kept: Collection[int]) -> None:
        last_readers = {slot: step for step in steps for slot in step.reads if slot not in kept}
        self._spent = [[i for i in step.reads if last_readers.get(i) is step] for step in steps]

    def walk(
        self, runs: Sequence[Run], slots: Slots, symbols: Symbols, context: CallContext
    ) -> None:
        # A strict zip is slow enough to show in a short call.
        for number, spent in enumerate(self._spent):
            runs[number](slots, symbols, context)
            for slot in spent:
                slots[slot] = None


class Dataflow(Executor):
    """Of the steps that are ready, the one with the longest way still ahead of it goes first."""

    name = "dataflow"

    def __init__(self, steps: Sequence[Step], kept: Collection[int]) -> None:
        urgency = ranks([step.after for step in steps], [step.seconds for step in steps])
        self.entries = [(-rank, number) for number, rank in enumerate(urgency)]
        self.waits = [len(step.after) for step in steps]
        self.first = sorted(entry for entry in self.entries if not self.waits[entry[1]])
        self.reads = [[slot for slot in step.reads if slot not in kept] for step in steps]
        self.readers = dict(Counter(slot for slots in self.reads for slot in slots))
        self.followers: list[list[int]] = [[] for _ in steps]
        for number, step in enumerate(steps):
            for earlier in step.after:
                self.followers[earlier].append(number)

    def walk(
        self, runs: Sequence[Run], slots: Slots, symbols: Symbols, context: CallContext
    ) -> None:
        agenda = _Agenda(self, slots)
        while agenda.ready:
            runs[number := agenda.take()](slots, symbols, context)
            agenda.finish(number)


class _Agenda:
    """One call's progress through the partial order."""

    def __init__(self, order: Dataflow, slots: Slots) -> None:
        self._order, self._slots = order, slots
        self._waits, self._readers = order.waits.copy(), order.readers.copy()
        self.ready = order.first.copy()

    def take(self) -> int:
        return heappop(self.ready)[1]

    def finish(self, number: int) -> None:
        order = self._order
        for slot in order.reads[number]:
            self._readers[slot] -= 1
            if not self._readers[slot]:
                self._slots[slot] = None
        for later in order.followers[number]:
            self._waits[later] -= 1
            if not self._waits[later]:
                heappush(self.ready, order.entries[later])


class Parallel(Dataflow):
    """As many ready steps at once as there are cores, and at least two."""

    name = "parallel"

    @cached_property
    def _helpers(self) -> int:
        return max(allowed_threads() - 1, 1)

    def walk(
        self, runs: Sequence[Run], slots: Slots, symbols: Symbols, context: CallContext
    ) -> None:
        group = TaskGroup(_Agenda(self, slots), self._helpers, context)
        group.lead(lambda number, context: runs[number](slots, symbols, context))


EXECUTORS: dict[str, type[Executor]] = {kind.name: kind for kind in (Linear, Dataflow, Parallel)}


def default_executor(steps: Sequence[Step]) -> str:
    """The host's backends share its cores, so only work on another device is worth overlapping."""
    places = {step.backend.on_host for step in steps if isinstance(step, Segment)}
    is_chain = all(number in step.after for number, step in enumerate(steps[1:]))
    return "parallel" if len(places) > 1 and not is_chain else "linear"
