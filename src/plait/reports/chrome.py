"""The record of a call in Chrome's trace event format."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from plait.runtime.steps import Segment
from plait.runtime.trace import Span

_PHASES = "look-up", "set-up", "execution"


def trace_events(call: Span, memory: Sequence[tuple[float, int]]) -> Iterator[dict[str, Any]]:
    """`memory` has the bytes in use from each moment on."""
    process = os.getpid()

    def at(moment: float, name: str, **rest: object) -> dict[str, Any]:
        return {"name": name, "pid": process, "ts": 1e6 * (moment - call.start), **rest}

    def lasting(span: Span, start: float, seconds: float, name: str, **args: object) -> Any:
        return at(start, name, ph="X", tid=span.thread, dur=1e6 * seconds, args=args)

    yield lasting(call, call.start, call.seconds, "call")
    for span in call.descendants():
        assert span.step
        title = f"cluster {span.step.name}" if span.step.name else "transfer"
        yield lasting(span, span.start, span.seconds, f"{title}: {span.step.where}")
        start = span.start
        for name, seconds in zip(_PHASES, span.phases, strict=True):
            if isinstance(span.step, Segment):
                yield lasting(span, start, seconds, name)
            start += seconds
        # A loop's kernels are summed over its trips, so each starts where the one before ends.
        start = span.end - span.phases[-1]
        for kernel in span.kernel_runs:
            start = min(max(start, kernel.start), span.end)
            seconds = min(kernel.seconds, span.end - start)
            nodes = [source.name for source in kernel.sources]
            facts = {"runs": kernel.runs, "flops": kernel.flops, "bytes": kernel.bytes}
            yield lasting(span, start, seconds, kernel.name, nodes=nodes, **facts)
            start += seconds
    for moment, level in memory:
        yield at(moment, "tensors", ph="C", args={"bytes": level})
