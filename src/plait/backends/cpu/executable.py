"""A compiled cluster: machine code once, a table of arguments per signature, one call per run."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from plait.backends.cpu.dispatch import FrameField, Status
from plait.backends.cpu.dsl import Layout
from plait.backends.cpu.jit import Library
from plait.backends.cpu.step_table import StepTable, TableTemplate
from plait.backends.cpu.stopwatch import Stopwatch
from plait.backends.cpu.storage import ABSOLUTE, ARENA, EXTERNAL, Storage
from plait.backends.cpu.thread_pool import ThreadPool, openmp_entry
from plait.backends.protocol import Bound, Executable, bad_input
from plait.ir import Array, Check, Dim, Shape, Sizes, Sources
from plait.support.call_context import CallContext, KernelRun
from plait.support.errors import BackendError, InputError, PlaitError
from plait.support.host_memory import Blocks, address_of, allocate
from plait.support.limits import memory_limit, require_memory
from plait.support.memory_planner import aligned

# How much work each thread does before native code pauses, in estimated cycles. A pause takes the
# GIL, so there is none where nothing could stop the call: only the main thread handles signals.
_DEADLINE_BUDGET = 10_000_000
_CANCELLABLE_BUDGET = 100_000_000
_MAIN_THREAD_BUDGET = 200_000_000
_UNLIMITED = 2**63 - 1

# As plain integers, which index faster.
_PLAN, _POSITION, _BUDGET = int(FrameField.PLAN), int(FrameField.POSITION), int(FrameField.BUDGET)
_ARENA, _EXTERNAL = FrameField.BASES + ARENA, FrameField.BASES + EXTERNAL


@dataclass(frozen=True)
class _Binding:
    plan: StepTable
    table: int  # Its address.
    frame_size: int
    unfit: Mapping[range, Callable[[], PlaitError]]


class Facts(NamedTuple):
    """What is still wanted of a kernel once it has been compiled."""

    name: str
    flops: Shape
    touched: tuple[Layout, ...]
    fault: Callable[[int, int], Exception] | None


class Guarded(NamedTuple):
    """The steps of a branch or of a loop's body, and what they need of the sizes if they run."""

    steps: range
    checks: tuple[Check, ...]
    buffers: set[Dim]  # The sizes of those that only they use.


@dataclass(frozen=True)
class CpuExecutable(Executable):
    """It holds no address, so the cache can store it."""

    _library: Library | None
    _storage: Storage
    _template: TableTemplate
    _regions: Sequence[Guarded]  # Each is after those inside it.
    _steps: Sequence[tuple[Sources, Facts]]
    _pool: ThreadPool
    _frames: Blocks[Memory]

    def bind(self, sizes: Sizes) -> Bound:
        return partial(self._run, self._binding(sizes))

    def instrument(self, sizes: Sizes) -> Bound:
        binding = self._binding(sizes, self._pool.stamp)
        live = self._storage.live_bytes(sizes, list(binding.unfit))

        def kernels(stopwatch: Stopwatch) -> Iterator[KernelRun]:
            for launch, runs, start, seconds in stopwatch.readings():
                sources, kernel = self._steps[launch]
                moved = sum(layout.footprint(sizes) for layout in kernel.touched)
                flops = math.prod(sizes.shape(kernel.flops))
                yield KernelRun(kernel.name, sources, flops, moved, runs, start, seconds)

        def run(inputs: Sequence[Array], outputs: Sequence[Array], context: CallContext) -> None:
            probe = context.probe
            assert probe
            stopwatch = Stopwatch(binding.plan.launches, self._pool.ticks)
            self._run(binding, inputs, outputs, context, address_of(stopwatch.record))
            probe.kernels, probe.live_bytes = kernels(stopwatch), live

        return run

    def _binding(self, sizes: Sizes, stamp: int = 0) -> _Binding:
        unfit = self._unfit_regions(sizes)
        offsets, arena_size = self._storage.place(sizes, list(unfit))
        tensors = arena_size + sizes(self._storage.result_bytes)
        require_memory(tensors, "its tensors")
        code = self._library.addresses if self._library else np.empty(0, np.int64)
        plan = self._template.bind(sizes, code, offsets, unfit, self._pool.trap, stamp)
        require_memory(tensors + plan.arena, "its tensors and its kernels' scratch")
        return _Binding(plan, address_of(plan.table), plan.arena + arena_size, unfit)

    def _unfit_regions(self, sizes: Sizes) -> dict[range, Callable[[], PlaitError]]:
        """The branches and bodies that these sizes do not fit: an error only if one is entered."""
        unfit: dict[range, Callable[[], PlaitError]] = {}
        for region in reversed(self._regions):
            if any(region.steps.start in outer for outer in unfit):
                continue
            failures = (check.failure(sizes) for check in region.checks)
            if failure := next(filter(None, failures), None):
                unfit[region.steps] = partial(InputError, failure)
            elif (largest := max(map(sizes, region.buffers), default=0)) > memory_limit():
                message = f"out of memory: a tensor in a branch or a loop takes {largest} bytes"
                unfit[region.steps] = partial(BackendError, message)
        return unfit

    def _run(
        self,
        binding: _Binding,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        context: CallContext,
        record: int = 0,
    ) -> None:
        _, frame = loan = self._frames.borrow(binding.frame_size)
        plan, words = binding.plan, frame.words
        words[_PLAN], words[_POSITION], words[_ARENA] = binding.table, 0, frame.address + plan.arena
        for base, array in enumerate((*inputs, *outputs), _EXTERNAL):
            words[base] = address_of(array)
        if context.is_armed:
            context.check()
            budget = _DEADLINE_BUDGET if context.has_timeout else _CANCELLABLE_BUDGET
            words[_BUDGET] = budget * plan.lanes
        elif threading.current_thread() is threading.main_thread():
            words[_BUDGET] = _MAIN_THREAD_BUDGET * plan.lanes
        else:
            words[_BUDGET] = _UNLIMITED
        if context.probe:
            words[FrameField.RECORD] = record
            context.probe.arena_bytes = binding.frame_size - plan.arena
            context.probe.set_up()
        try:
            while status := self._pool.run(frame.address, 1 if frame.openmp else plan.lanes):
                if status == Status.FAILED:
                    # With a record, every other step is a stamp.
                    step = (words[FrameField.FAILED] - 1) // (2 if record else 1)
                    raise self._error(
                        binding, step, *words[FrameField.FAULT : FrameField.FAULT + 2]
                    )
                context.check()
        finally:
            self._frames.give_back(loan)

    def _error(self, binding: _Binding, step: int, *details: int) -> PlaitError:
        launch = binding.plan.launches[step]
        for steps, failure in binding.unfit.items():
            if launch == steps.start:
                return failure()
        sources, kernel = self._steps[launch]
        assert kernel.fault
        return bad_input(sources, kernel.fault(*details))


class Memory:
    """One call's frame."""

    def __init__(self, on_openmp: bool, size: int) -> None:
        memory = allocate(aligned(size))
        self.address = address_of(memory)
        self.words = memory.data.cast("q")
        self.words[FrameField.BASES + ABSOLUTE] = 0
        self.openmp = self.words[FrameField.OPENMP] = openmp_entry() if on_openmp else 0
