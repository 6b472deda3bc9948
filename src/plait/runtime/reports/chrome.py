"""The record of a call in Chrome's trace event format."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from plait.runtime.vm.steps import Segment
from plait.runtime.vm.trace import Span

_PHASES = "look-up", "set-up", "execution"


def trace_events(call: Span, memory: Sequence[tuple[float, int]]) -> Iterator[dict[str, Any]]:
    """`memory` has the bytes in use from each moment on."""
    process = os.getpid()

    def stamp(moment: float) -> float:
        # Perfetto cuts a start and a duration to nanoseconds separately, and drops an event that
        # then overlaps its neighbour. Eighths of a microsecond are exact in both units.
        return round(8e6 * (moment - call.start)) / 8

    def at(moment: float, name: str, **rest: object) -> dict[str, Any]:
        return {"name": name, "pid": process, "ts": stamp(moment), **rest}

    def lasting(span: Span, start: float, end: float, name: str, **args: object) -> Any:
        return at(start, name, ph="X", tid=span.thread, dur=stamp(end) - stamp(start), args=args)

    yield lasting(call, call.start, call.end, "call")
    for span in call.descendants():
        assert span.step
        title = f"cluster {span.step.name}" if span.step.name else "transfer"
        yield lasting(span, span.start, span.end, f"{title}: {span.step.where}")
        moments = [*accumulate(span.phases[:-1], initial=span.start), span.end]
        if isinstance(span.step, Segment):
            for name, (start, end) in zip(_PHASES, pairwise(moments), strict=True):
                yield lasting(span, start, end, name)
        # A loop's kernels are summed over its iterations, so each starts where the last one ends.
        end = moments[-2]
        for kernel in span.kernel_runs:
            start = min(max(end, kernel.start), span.end)
            end = min(start + kernel.seconds, span.end)
            nodes = [source.name for source in kernel.sources]
            facts = {"runs": kernel.runs, "flops": kernel.flops, "bytes": kernel.bytes}
            yield lasting(span, start, end, kernel.name, nodes=nodes, **facts)
    for moment, level in memory:
        yield at(moment, "tensors", ph="C", args={"bytes": level})
