"""Three ways to walk one plan. Each empties a slot once its last reader has run."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from heapq import heappop, heappush
from typing import TypeAlias

from plait.backends.watch import Watch
from plait.options import MAX_THREADS, allowed_threads
from plait.plan.tasks import ranks
from plait.runtime.sizes import Symbols
from plait.runtime.steps import Segment, Slots, Step

# A step's `run`, or the same under a profiler.
Run: TypeAlias = Callable[[Slots, Symbols, Watch], None]


class Executor(ABC):
    name: str

    @abstractmethod
    def __init__(self, steps: Sequence[Step], kept: Collection[int]) -> None: ...

    @abstractmethod
    def walk(self, runs: Sequence[Run], slots: Slots, symbols: Symbols, watch: Watch) -> None: ...


class Linear(Executor):
    """In the planned order."""

    name = "linear"

    def __init__(self, steps: Sequence[Step], kept: Collection[int]) -> None:
        last_readers = {slot: step for step in steps for slot in step.reads if slot not in kept}
        self._spent = [[i for i in step.reads if last_readers.get(i) is step] for step in steps]

    def walk(self, runs: Sequence[Run], slots: Slots, symbols: Symbols, watch: Watch) -> None:
        for run, spent in zip(runs, self._spent, strict=True):
            run(slots, symbols, watch)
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

    def walk(self, runs: Sequence[Run], slots: Slots, symbols: Symbols, watch: Watch) -> None:
        agenda = _Agenda(self, slots)
        while agenda.ready:
            runs[number := agenda.take()](slots, symbols, watch)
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

    def __init__(self, steps: Sequence[Step], kept: Collection[int]) -> None:
        super().__init__(steps, kept)
        self._helpers = max(allowed_threads() - 1, 1)

    def walk(self, runs: Sequence[Run], slots: Slots, symbols: Symbols, watch: Watch) -> None:
        crew = _Crew(_Agenda(self, slots), self._helpers, watch)
        crew.lead(lambda number, watch: runs[number](slots, symbols, watch))


class _Crew:
    """The calling thread, and the helpers that it invites while steps are left waiting.

    The caller could do all the work itself, so a helper that is busy or late stalls nobody.
    """

    def __init__(self, agenda: _Agenda, helpers: int, watch: Watch) -> None:
        self._agenda, self._uninvited, self._running = agenda, helpers, 0
        self._errors: list[BaseException] = []
        self._watch = watch.or_when(lambda: bool(self._errors))
        self._changed = threading.Condition()

    def lead(self, run: Callable[[int, Watch], None]) -> None:
        """Returns or raises only once no step is running, since the caller then reuses memory."""
        while True:
            try:
                self._work(run)
                with self._changed:
                    self._changed.wait_for(lambda: self._has_work() or not self._running)
                    if not self._has_work():
                        break
            except KeyboardInterrupt as interrupt:
                self._errors.append(interrupt)
        if self._errors:
            raise self._errors[0]

    def _has_work(self) -> bool:
        return bool(self._agenda.ready) and not self._errors

    def _help(self, run: Callable[[int, Watch], None]) -> None:
        self._work(run)
        with self._changed:
            self._uninvited += 1

    def _work(self, run: Callable[[int, Watch], None]) -> None:
        while True:
            number = None
            try:
                with self._changed:
                    if not self._has_work():
                        return
                    number = self._agenda.take()
                    self._running += 1
                    self._invite(run)
                run(number, self._watch)
            except BaseException as error:
                self._errors.append(error)  # The first cancels the rest.
            finally:
                if number is not None:
                    with self._changed:
                        self._running -= 1
                        self._agenda.finish(number)
                        self._changed.notify()

    def _invite(self, run: Callable[[int, Watch], None]) -> None:
        if self._agenda.ready and self._uninvited:
            self._uninvited -= 1
            with suppress(RuntimeError):  # No thread can start, as while Python exits.
                helper_threads().submit(self._help, run)


@cache
def helper_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "plait")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=helper_threads.cache_clear)

EXECUTORS: dict[str, type[Executor]] = {kind.name: kind for kind in (Linear, Dataflow, Parallel)}


def default_executor(steps: Sequence[Step]) -> str:
    """The host's backends share its cores, so only work on another device is worth overlapping."""
    places = {step.backend.on_host for step in steps if isinstance(step, Segment)}
    is_chain = all(number in step.after for number, step in enumerate(steps[1:]))
    return "parallel" if len(places) > 1 and not is_chain else "linear"
