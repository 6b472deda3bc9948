"""The host's virtual machine. A routine is one graph: steps that pass values through slots."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

from plait.backends.device import HOST
from plait.ir import Check
from plait.runtime.sizes import Checker, Symbols
from plait.runtime.vm.arena import Arena
from plait.runtime.vm.executors import EXECUTORS, Linear
from plait.runtime.vm.plan import Plan, Slot
from plait.runtime.vm.steps import Listing, Move, Segment, Slots, Step
from plait.runtime.vm.trace import Span, traced
from plait.support.call_context import CallContext


class Runnable(Protocol):
    # Whether a result may be an input, a repeat, or a constant, which is read-only.
    may_share: bool
    # The inputs that it only copies to another device or layout, and so takes with any strides.
    uploaded: Collection[int]
    # Whether `into` may hold the inputs that the model's aliases name.
    updates_in_place: bool

    def run(
        self,
        inputs: Sequence[Any],
        symbols: Symbols,
        context: CallContext,
        into: Sequence[Any] = (),
    ) -> list[Any]:
        """Where it can, it writes results into the row-major arrays that `into` has for them."""

    def warm_up(self, inputs: Sequence[Any], symbols: Symbols, context: CallContext) -> None:
        """Spend whatever it takes to make such calls fast."""


class Routine(Listing):
    def __init__(
        self, plan: Plan, steps: Sequence[Step], checks: Sequence[Check], executor: str
    ) -> None:
        """There is a step for each of the plan's tasks. `checks` come before any."""
        self.steps, self.executor = steps, executor
        self._runs = [step.run for step in steps]
        self._initial = list(map(_frozen, plan.slots))[len(plan.graph.inputs) :]
        self._results = plan.results
        self._check = Checker(checks) if checks else None
        kind = EXECUTORS[executor] if len(steps) > 1 else Linear
        self._walk = kind(steps, set(plan.results)).walk
        self._arena = Arena(plan, in_order=kind is Linear) or None
        fresh = {slot for step in steps if step.is_fresh for slot in step.writes}
        self.may_share = len(fresh.intersection(plan.results)) < len(plan.results)
        self.updates_in_place = all(
            isinstance(x, Segment) and x.backend.updates_in_place for x in steps
        )
        read = {slot for step in steps if not isinstance(step, Move) for slot in step.reads}
        self.uploaded: Collection[int] = {*range(len(plan.graph.inputs))} - read - {*plan.results}

    def run(
        self,
        inputs: Iterable[Any],
        symbols: Symbols,
        context: CallContext,
        into: Sequence[Any] = (),
    ) -> list[Any]:
        if self._check:
            self._check(symbols)
        slots = [*inputs, *self._initial]
        if into:
            for slot, place in zip(self._results, into, strict=True):
                if slots[slot] is None:
                    slots[slot] = place
        loan = self._arena and self._arena.lend(slots, symbols)
        if context.probe:
            self._trace(slots, symbols, context)
        else:
            self._walk(self._runs, slots, symbols, context)
        if loan:
            # Not after an error, whose traceback may still show the tensors.
            assert self._arena
            self._arena.give_back(loan)
        return [slots[slot] for slot in self._results]

    def warm_up(self, inputs: Sequence[Any], symbols: Symbols, context: CallContext) -> None:
        """Regions are left as they are, since their sizes may change with every iteration."""
        self.run(inputs, symbols, context)
        for step in self.steps:
            if isinstance(step, Segment):
                step.tune(symbols)
        self.run(inputs, symbols, context)

    def _trace(self, slots: Slots, symbols: Symbols, context: CallContext) -> None:
        span = context.probe
        assert isinstance(span, Span)
        span.routine, start = self, time.perf_counter()
        self._walk([partial(traced, step) for step in self.steps], slots, symbols, context)
        if self._arena:
            layout = self._arena.layout(symbols)
            span.hold(layout.size, start)
            if layout.size > span.arena_bytes:
                span.arena_bytes, span.live_bytes = layout.size, layout.live


def _frozen(slot: Slot) -> Any:
    value = slot.value
    if value.data is None or slot.device is not HOST:
        return None
    view = value.data.view() if value.data.flags.c_contiguous else value.data.copy()
    view.flags.writeable = False
    return view
