"""A compiled cluster: machine code once, a table of arguments per signature, one call per run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait.backends.cpu import dispatch
from plait.backends.cpu.dispatch import WORD, Frame, Plan
from plait.backends.cpu.dsl import LINE, Code, Traced, module_text
from plait.backends.cpu.jit import Library
from plait.backends.cpu.memory import address_of, allocate
from plait.backends.cpu.pool import shared_pool
from plait.backends.cpu.shapes import Routine, Schedule
from plait.backends.cpu.storage import ABSOLUTE, ARENA, EXTERNAL, Home, Storage
from plait.backends.protocol import Bound, Watch, bad_input
from plait.ir import Array, Dim, Sizes, Sources, dims
from plait.plan.memory import aligned

# Sharing a step costs about a microsecond, and each claim of items a little.
_SHARED_STEP_CYCLES = 10_000
_CLAIM_CYCLES = 4_000
_CLAIMS_PER_LANE = 16


@dataclass(frozen=True)
class _Launch:
    """A step, without the buffers: some hold weights that have been packed since."""

    address: int
    kernel: Traced
    result_size: Dim
    operands: tuple[tuple[Home, Dim], ...]  # With byte offsets.
    sources: Sources


class CpuExecutable:
    def __init__(self, schedule: Schedule, threads: int) -> None:
        self._threads = threads
        self._pool = shared_pool()
        self._storage = storage = Storage(schedule)
        self._results = [(out.dtype, out.shape) for out in schedule.outputs]
        self._idle_frames: list[_Frame] = []

        routines = dict.fromkeys(step.routine for step in schedule.steps)
        traced: dict[Routine, Traced] = {r: r.trace(schedule.target, threads) for r in routines}
        names: dict[Code, str] = {}
        for routine, kernel in traced.items():
            names.setdefault(kernel.code, f"{routine.kernel.__name__}{len(names)}")
        functions = {name: code for code, name in names.items()}
        self._library = (
            Library(module_text(functions), functions, schedule.target) if names else None
        )

        self._launches = [
            _Launch(
                self._library.address(names[traced[step.routine].code]),
                traced[step.routine],
                dims.product(step.operands[0].shape),
                tuple(
                    (storage.homes[x.buffer], x.offset * x.dtype.itemsize) for x in step.operands
                ),
                step.sources,
            )
            for step in schedule.steps
            if self._library
        ]
        del storage.homes

    def bind(self, sizes: Sizes) -> Bound:
        launches = [launch for launch in self._launches if sizes(launch.result_size)]
        offsets, arena_size = self._storage.place(sizes)
        steps: list[int] = []
        arguments: list[int] = []
        first_argument = Plan.STEPS + len(launches) * dispatch.Step.SIZE
        for launch in launches:
            kernel, items = launch.kernel, sizes(launch.kernel.items)
            grain = self._grain(items, sizes(kernel.item_cycles))
            steps += launch.address, first_argument + len(arguments), items, grain
            for home, offset in launch.operands:
                start = offsets[home.place] if home.base == ARENA else home.place
                arguments += home.base, start + sizes(offset)
            arguments += sizes.shape(kernel.dims)

        lanes = self._threads if any(steps[dispatch.Step.GRAIN :: dispatch.Step.SIZE]) else 1
        counters = aligned((Frame.BASES + self._storage.base_count) * WORD)
        counter_row = aligned(len(launches) * WORD) + LINE
        scratch = counters + (lanes + 1) * counter_row
        per_lane = max((sizes(launch.kernel.scratch_bytes) for launch in launches), default=0)
        arena = scratch + lanes * per_lane
        header = len(launches), lanes, counters // WORD, counter_row // WORD, scratch, per_lane
        table = np.array([*header, *steps, *arguments], np.int64)
        table_address = address_of(table)
        results = [(sizes.shape(shape), dtype) for dtype, shape in self._results]

        def call(inputs: Sequence[Array], watch: Watch, _keep: Array = table) -> list[Array]:
            outputs = [np.empty(shape, dtype) for shape, dtype in results]
            frame = self._borrow(arena + arena_size)
            words = frame.words
            words[Frame.PLAN] = table_address
            words[Frame.BASES + ARENA] = frame.address + arena
            for base, array in enumerate((*inputs, *outputs), Frame.BASES + EXTERNAL):
                words[base] = address_of(array)
            status = self._pool.run(frame.address, lanes)
            details = status and words[Frame.FAULT : Frame.FAULT + 2].tolist()
            self._idle_frames.append(frame)
            if details:
                failed = launches[status - 1]
                assert failed.kernel.fault
                raise bad_input(failed.sources, failed.kernel.fault(*details))
            return outputs

        return call

    def _grain(self, items: int, item_cycles: int) -> int:
        if self._threads == 1 or items == 1 or items * item_cycles < _SHARED_STEP_CYCLES:
            return 0
        return max(_CLAIM_CYCLES // item_cycles, items // (self._threads * _CLAIMS_PER_LANE), 1)

    def _borrow(self, size: int) -> _Frame:
        """Each call has a frame to itself. All signatures share them, and they only grow."""
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            return _Frame(size)
        return frame if frame.size >= size else _Frame(size)


class _Frame:
    def __init__(self, size: int) -> None:
        memory = allocate(aligned(size))
        self.size = size
        self.address = address_of(memory)
        self.words = memory.data.cast("q")
        self.words[Frame.BASES + ABSOLUTE] = 0
