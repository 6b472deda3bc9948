"""The record of one call, which `explain`, `profile` and measured placement all read."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from plait.ir import Sizes
from plait.runtime.sizes import Symbols
from plait.runtime.vm.steps import Listing, Move, Segment, Slots, Step
from plait.support.call_context import CallContext, KernelRun, Probe

PHASES = ("look_up", "set_up", "execution")


@dataclass(kw_only=True)
class Span(Probe):
    """One run of a step. At the root, which has no step, the whole call."""

    step: Step | None = None
    start: float = field(default_factory=time.perf_counter)
    end: float = 0
    thread: int = field(default_factory=threading.get_native_id)
    symbols: Symbols = field(default_factory=dict)
    moved_bytes: int = 0  # By a transfer.
    inner: list[Span] = field(default_factory=list)
    routine: Listing | None = None  # The last that ran inside it.
    race: Mapping[str, float] = field(default_factory=dict)  # The plans that were timed.
    winner: str | None = None
    elsewhere: list[dict[str, float]] = field(default_factory=list)  # Workers' summaries.
    batch: dict[str, Any] = field(default_factory=dict)  # How the call is cut. This is one shard.
    # When bytes were taken or released. A whole call shares one list.
    memory: list[tuple[float, int]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def phases(self) -> tuple[float, float, float]:
        """The seconds for looking up its plan, for putting tensors in place, and for the work."""
        found = self.looked_up_at or self.start
        ready = self.set_up_at or found
        return found - self.start, ready - found, self.end - ready

    @property
    def is_opaque(self) -> bool:
        """Whether it is a backend's that tells nothing of its kernels and its memory."""
        return isinstance(self.step, Segment) and self.kernels == ()

    @cached_property
    def kernel_runs(self) -> list[KernelRun]:
        """Worked out after the call, so that its time does not include them."""
        return list(self.kernels)

    @cached_property
    def flops(self) -> int:
        if not isinstance(self.step, Segment):
            return 0
        # Only the kernels know how often a native loop went round.
        sizes = Sizes(self.symbols)
        return sum(kernel.flops * kernel.runs for kernel in self.kernel_runs) or sum(
            math.prod(map(sizes, node.flops)) for node in self.step.nodes
        )

    def memory_levels(self) -> list[tuple[float, int]]:
        """At the root: the bytes in use from each moment on."""
        changes = sorted(change for change in self.memory if change[0] <= self.end)
        return list(zip((at for at, _ in changes), accumulate(n for _, n in changes), strict=True))

    def summary(self) -> dict[str, float]:
        """At the root. The phases are summed over clusters, and over shards that overlap."""
        segments = [span for span in self.descendants() if isinstance(span.step, Segment)]
        hits = sum(span.was_planned for span in segments)
        own = {
            **phase_ms(segments),
            "peak_bytes": max((level for _, level in self.memory_levels()), default=0),
            "hits": hits,
            "misses": len(segments) - hits,
        }
        totals = {name: sum(each[name] for each in (own, *self.elsewhere)) for name in own}
        return {"ms": 1e3 * self.seconds, **totals}

    def descendants(self) -> Iterator[Span]:
        for span in self.inner:
            yield span
            yield from span.descendants()

    def hold(self, size: int, start: float) -> None:
        """Note memory that was in use from `start` until now."""
        self.memory += (start, size), (time.perf_counter(), -size)


def phase_ms(spans: Sequence[Span]) -> dict[str, float]:
    return {f"{name}_ms": 1e3 * sum(s.phases[i] for s in spans) for i, name in enumerate(PHASES)}


def traced(step: Step, slots: Slots, symbols: Symbols, context: CallContext) -> None:
    """Run a step, and add its span to the one that is being watched."""
    parent = context.probe
    assert isinstance(parent, Span)
    given = {id(slots[slot]) for slot in step.reads + step.writes}
    span = Span(step=step, memory=parent.memory, wants_kernels=parent.wants_kernels)
    probed = context.probed(span)
    span.start = time.perf_counter()
    step.run(slots, symbols, probed)
    for device in step.devices:
        device.synchronise()
    span.end = time.perf_counter()
    parent.inner.append(span)

    if isinstance(step, Segment):
        span.hold(span.arena_bytes, span.start)
        span.symbols = symbols.copy()
    elif isinstance(step, Move):
        stayed = slots[step.writes[0]] is slots[step.reads[0]]
        span.moved_bytes = 0 if stayed else slots[step.host_slot].nbytes
    for result in (slots[slot] for slot in step.writes):
        # What a region made has been counted there.
        if isinstance(result, np.ndarray) and id(result) not in given and not span.inner:
            span.memory.append((span.start, result.nbytes))
            weakref.finalize(result, _release, span.memory, result.nbytes).atexit = False


def _release(memory: list[tuple[float, int]], size: int) -> None:
    memory.append((time.perf_counter(), -size))
