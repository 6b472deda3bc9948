"""What runs where, and why."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from plait.ir import Sources
from plait.ir.source import merge
from plait.runtime.reports import text
from plait.runtime.reports.graphviz import graphviz
from plait.runtime.vm.steps import Listing, Move, Step
from plait.runtime.vm.trace import Span
from plait.support import text_tables
from plait.support.errors import InputError

_FUSIONS_SHOWN = 12


class Explanation:
    """Made by `Model.explain`. Printing it gives a table.

    `placement` maps the names of the model's nodes to backends, or to `"host"` for control flow
    that no backend took. A node that was folded away at load runs nowhere, and is absent.
    """

    def __init__(self, call: Span) -> None:
        assert call.routine
        runs: dict[Step | None, list[Span]] = defaultdict(list)
        for span in call.descendants():
            runs[span.step].append(span)
        steps = list(_steps(call.routine))
        total = sum(span.flops for span in call.descendants()) or 1
        self.placement = _placement([step for step, _ in steps])
        self._report = {
            "executor": call.routine.executor,
            "clusters": [
                _cluster(step, after, runs[step], total)
                for step, after in steps
                if not isinstance(step, Move)
            ],
            "transfers": [
                _transfer(step, runs[step]) for step, _ in steps if isinstance(step, Move)
            ],
            "arena_bytes": _arena_bytes(call),
            "batch": call.batch,
            "race_ms": {name: 1e3 * seconds for name, seconds in call.race.items()},
            "race_winner": call.winner,
            "placement": self.placement,
        }

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(self._report)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON (`.json`), for Graphviz (`.dot`, `.gv`), or as the table (`.txt`)."""
        match Path(path).suffix.lower():
            case ".json":
                text.write(path, json.dumps(self._report, indent=2))
            case ".dot" | ".gv":
                text.write(path, graphviz(self._report))
            case ".txt":
                text.write(path, str(self))
            case _:
                raise InputError(f"{os.fspath(path)!r} must end in .json, .dot, .gv or .txt")

    def __str__(self) -> str:
        return "\n\n".join(_sections(self._report))

    __repr__ = __str__


def _steps(routine: Listing) -> Iterator[tuple[Step, list[str]]]:
    """Each with the names of the clusters that it waits for, directly or through transfers."""
    waits: list[list[str]] = []
    for step in routine.steps:
        earlier = ((routine.steps[i].name, waits[i]) for i in step.after)
        behind = ([name] if name else further for name, further in earlier)
        waits.append(list(dict.fromkeys(name for names in behind for name in names)))
        yield step, waits[-1]
        for region in step.regions():
            yield from _steps(region)


def _placement(steps: Sequence[Step]) -> dict[str, str]:
    """Of a node that became several, the part that did not go to the first backend tells most."""
    found: dict[str, tuple[tuple[bool, bool], str]] = {}
    for step in steps:
        for node in step.nodes:
            claim = (step.where != "host", bool(node.reason)), step.where
            for source in node.sources + node.inside:
                found[source.name] = max(found.get(source.name, claim), claim)
    return {name: where for name, (_, where) in found.items()}


def _cluster(step: Step, after: list[str], runs: Sequence[Span], total: int) -> dict[str, Any]:
    reasons: dict[str, list[Sources]] = defaultdict(list)
    for node in step.nodes:
        if node.reason:
            reasons[node.reason].append(node.sources)
    # Only a backend that tells of its kernels shows more than the rewrites have merged.
    kernels = {kernel.sources: kernel.name for span in runs for kernel in span.kernel_runs}
    groups = kernels or {node.sources: node.op for node in step.nodes if node.flops != (0,)}
    flops = sum(span.flops for span in runs)
    told = not any(span.is_opaque for span in runs)
    return {
        "name": step.name,
        "backend": step.where,
        "after": after,
        "nodes": _names(step.sources),
        "runs": len(runs),
        "flops": flops,
        "share": flops / total,
        "arena_bytes": max((span.arena_bytes for span in runs), default=0) if told else None,
        "reasons": [
            {"reason": reason, "nodes": _names(merge(*sources))}
            for reason, sources in reasons.items()
        ],
        "fusions": [
            {"into": name, "nodes": _names(sources), "op_types": [s.op_type for s in sources]}
            for sources, name in groups.items()
            if len(sources) > 1
        ],
    }


def _transfer(step: Move, runs: Sequence[Span]) -> dict[str, Any]:
    source, target = (device.name for device in step.devices)
    moved = sum(span.moved_bytes for span in runs)
    return {"tensor": step.cargo, "from": source, "to": target, "runs": len(runs), "bytes": moved}


def _arena_bytes(span: Span) -> int:
    """The tensors between clusters, and the clusters' own, which take turns on each thread."""
    largest: Counter[int] = Counter()
    for inner in span.inner:
        largest[inner.thread] = max(largest[inner.thread], _arena_bytes(inner))
    return span.arena_bytes + largest.total()


def _names(sources: Sources) -> list[str]:
    return [source.name for source in sources]


def _sections(report: dict[str, Any]) -> Iterator[str]:
    def row(c: dict[str, Any]) -> Sequence[object]:
        share, arena = f"{c['share']:.1%}", text_tables.size(c["arena_bytes"])
        after = text.some(c["after"])
        return c["name"], c["backend"], len(c["nodes"]), c["runs"], share, arena, after

    clusters = report["clusters"]
    columns = ["cluster", "backend", ">nodes", ">runs", ">arithmetic", ">arena", "after"]
    yield text_tables.table(columns, map(row, clusters))
    reasons: dict[tuple[str, str], list[str]] = defaultdict(list)
    for cluster in clusters:
        for each in cluster["reasons"]:
            reasons[cluster["backend"], each["reason"]] += each["nodes"]
    if reasons:
        rows = ((*key, text.some(nodes)) for key, nodes in reasons.items())
        yield text_tables.table(["on", "because", "nodes"], rows)
    fusions = Counter(
        (each["into"], " + ".join(each["op_types"])) for c in clusters for each in c["fusions"]
    )
    if fusions:
        shown = [(count, *kind) for kind, count in fusions.most_common(_FUSIONS_SHOWN)]
        if rest := fusions.total() - sum(count for count, *_ in shown):
            shown.append((rest, "others", ""))
        yield text_tables.table([">fusions", "into", "of"], shown)
    if transfers := report["transfers"]:
        moves = ((t["tensor"], t["from"], t["to"], text_tables.size(t["bytes"])) for t in transfers)
        yield text_tables.table(["transfer of", "from", "to", ">size"], moves)
    if race := report["race_ms"]:
        marks = {report["race_winner"]: "chosen"}
        plans = ((name, f"{ms:.3f}", marks.get(name, "")) for name, ms in race.items())
        yield text_tables.table(["measured plan", ">ms", ""], plans)
    yield text.batch(report["batch"])
    yield (
        f"executor {report['executor']}, arena {text_tables.size(report['arena_bytes'])}, "
        f"transfers {len(transfers)}"
    )
