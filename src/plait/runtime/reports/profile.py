"""Where one call's time and memory went."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

from plait.runtime.reports import text
from plait.runtime.reports.chrome import trace_events
from plait.runtime.vm.steps import Segment, Step
from plait.runtime.vm.trace import PHASES, Span, phase_ms
from plait.support import text_tables
from plait.support.call_context import KernelRun

_KERNELS_SHOWN = 20


class Profile:
    """Made by `Model.profile`. Printing it gives a table."""

    def __init__(self, call: Span) -> None:
        runs: dict[Step, list[Span]] = defaultdict(list)
        for span in sorted(call.descendants(), key=lambda span: span.start):
            assert span.step
            runs[span.step].append(span)
        backends = {step.backend for step in runs if isinstance(step, Segment)}
        rooflines = {backend.name: backend.roofline() for backend in backends}
        levels, lanes = call.memory_levels(), call.batch["at_once"]
        self._events = list(trace_events(call, levels))
        self._report = {
            "ms": 1e3 * call.seconds,
            "peak_bytes": max((level for _, level in levels), default=0),
            "batch": call.batch,
            "ceilings": {
                name: {
                    "gflops": best.flops_per_second / 1e9 / lanes,
                    "gbps": best.bytes_per_second / 1e9,
                }
                for name, best in rooflines.items()
                if best
            },
            "clusters": [_cluster(step, spans) for step, spans in runs.items()],
            "kernels": [row for step, spans in runs.items() for row in _kernels(step, spans)],
        }

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(self._report)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a Chrome trace, which Perfetto opens."""
        text.write(path, json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"}))

    def __str__(self) -> str:
        return "\n\n".join(_sections(self._report))

    __repr__ = __str__


def _cluster(step: Step, spans: Sequence[Span]) -> dict[str, Any]:
    largest = max(spans, key=lambda span: span.arena_bytes)
    return {
        "name": step.name or "transfer",
        "backend": step.where,
        "runs": len(spans),
        **phase_ms(spans),
        "flops": sum(span.flops for span in spans),
        "arena_bytes": None if largest.is_opaque else largest.arena_bytes,
        "live_bytes": None if largest.is_opaque else largest.live_bytes,
    }


def _kernels(step: Step, spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    """A node's runs of one kernel are one row: its iterations round a loop, or a border's sides."""
    groups: dict[object, list[KernelRun]] = defaultdict(list)
    for kernel in (kernel for span in spans for kernel in span.kernel_runs):
        groups[kernel.name, kernel.sources].append(kernel)
    for runs in groups.values():
        nanoseconds = max(1e9 * sum(run.seconds for run in runs), 1)
        yield {
            "cluster": step.name,
            "backend": step.where,
            "kernel": runs[0].name,
            "nodes": [source.name for source in runs[0].sources],
            "runs": sum(run.runs for run in runs),
            "ms": nanoseconds / 1e6,
            "gflops": sum(run.flops * run.runs for run in runs) / nanoseconds,
            "gbps": sum(run.bytes * run.runs for run in runs) / nanoseconds,
        }


def _sections(report: dict[str, Any]) -> Iterator[str]:
    def cluster(row: dict[str, Any]) -> Sequence[object]:
        times = (f"{row[f'{phase}_ms']:.3f}" for phase in PHASES)
        arena = text_tables.size(row["arena_bytes"])
        return row["name"], row["backend"], row["runs"], *times, arena

    def time_and_share(ms: float) -> tuple[str, str]:
        return f"{ms:.3f}", f"{ms / report['ms']:.1%}"

    def kernel(row: dict[str, Any]) -> Sequence[object]:
        best = report["ceilings"].get(row["backend"])
        rates = [
            f"{row[unit]:.1f}" + (f" {row[unit] / best[unit]:4.0%}" if best else "")
            for unit in ("gflops", "gbps")
        ]
        nodes = text.some(row["nodes"], 1)
        return row["kernel"], row["runs"], *time_and_share(row["ms"]), *rates, nodes

    yield text_tables.table(
        ["cluster", "backend", ">runs", ">look-up ms", ">set-up ms", ">execution ms", ">arena"],
        map(cluster, report["clusters"]),
    )
    if kernels := sorted(report["kernels"], key=lambda row: -row["ms"]):
        rows = list(map(kernel, kernels[:_KERNELS_SHOWN]))
        if rest := kernels[_KERNELS_SHOWN:]:
            ms = sum(row["ms"] for row in rest)
            rows.append((f"{len(rest)} more", "", *time_and_share(ms), "", "", ""))
        yield text_tables.table(
            ["kernel", ">runs", ">ms", ">share", ">GFLOP/s", ">GB/s", "nodes"], rows
        )
    lines = [
        f"{report['ms']:.3f} ms, with a peak of {text_tables.size(report['peak_bytes'])} in tensors"
    ]
    if report["batch"]["shards"] > 1:
        lines.append(f"that is one shard alone, of {text.shards(report['batch'])}")
    if opaque := {row["backend"] for row in report["clusters"] if row["arena_bytes"] is None}:
        lines.append(f"the kernels and memory inside {', '.join(sorted(opaque))} cannot be seen")
    for name, best in report["ceilings"].items():
        rates = f"{best['gflops']:.0f} GFLOP/s, and {best['gbps']:.0f} GB/s from memory"
        lines.append(f"the roofline of {name} is {rates}")
    yield "\n".join(lines)
