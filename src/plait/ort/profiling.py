"""`enable_profiling`: a session's calls, in the JSON that ONNX Runtime's profiler writes.

That is a list of Chrome's trace events, in which each kernel of Plait's stands for a node.
"""

from __future__ import annotations

import json
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from plait.ort.providers import CPU
from plait.runtime.reports.chrome import trace_events
from plait.runtime.vm.trace import Span
from plait.support.call_context import CallContext
from plait.support.errors import warn
from plait.support.files import write_failure

# A session that nobody stops profiling would otherwise fill the memory.
_MAX_EVENTS = 1_000_000


class Profiler:
    def __init__(self, prefix: str) -> None:
        self.start_ns, self._start = time.time_ns(), time.perf_counter()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []
        # A profile that is never ended is written when its session goes.
        self._write = weakref.finalize(self, _write, os.path.abspath(self._path), self._events)

    @contextmanager
    def watching(self, context: CallContext) -> Iterator[CallContext]:
        """Records the call that is made in the context that this gives."""
        call = Span()
        yield context.probed(call)
        call.end = time.perf_counter()
        if len(self._events) < _MAX_EVENTS:
            offset = 1e6 * (call.start - self._start)
            self._events += [_translated(event, offset) for event in trace_events(call, ())]

    def write(self) -> str:
        self._write()
        return self._path


def _write(path: str, events: list[dict[str, Any]]) -> None:
    try:
        Path(path).write_text(json.dumps(events), "utf-8")
    except OSError as error:  # ONNX Runtime goes on too, and a finaliser has nobody to raise to.
        warn(f"cannot write the profile {path!r}: {write_failure(error)}")


def _translated(event: dict[str, Any], offset: float) -> dict[str, Any]:
    name, facts = event["name"], event["args"]
    if "nodes" in facts:
        node = facts["nodes"][0] if facts["nodes"] else name
        facts = facts | {"op_name": name, "provider": CPU}
        event = event | {"cat": "Node", "name": f"{node}_kernel_time", "args": facts}
    else:
        event = event | {"cat": "Session", "name": "model_run" if name == "call" else name}
    return event | {"ts": offset + event["ts"]}
