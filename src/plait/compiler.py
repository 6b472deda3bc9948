"""The whole flow from an imported model to a program."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from plait import passes
from plait.backends.protocol import Backend
from plait.backends.reference import ReferenceBackend
from plait.errors import BackendError, UnsupportedError
from plait.ir import Graph, Module, Node, describe, show, verify
from plait.ir.printer import dump, dumping
from plait.options import Options
from plait.plan.partition import Placement, partition, place
from plait.runtime.program import Program


def compile_module(module: Module, options: Options) -> Program:
    backends = [_start(name, options) for name in dict.fromkeys(options.backends)]

    graph = _checked("imported", module.graph)
    graph = _checked("simplified", passes.simplified(graph))
    graph = _checked("composites", passes.with_composites(graph))
    graph = _checked("norms-absorbed", passes.with_norms_absorbed(graph))

    placements = place(graph, [*backends, ReferenceBackend()])
    _report_fallbacks(placements, options)
    compiled = [
        (cluster, cluster.backend.compile(cluster.backend.prepare(cluster.graph)))
        for cluster in partition(graph, placements)
    ]
    return Program(replace(module, graph=graph), compiled)


def _start(name: str, options: Options) -> Backend[Any]:
    if name == "cpu":
        from plait.backends.cpu import CpuBackend

        return CpuBackend(options.threads)
    if name == "reference":
        return ReferenceBackend()
    raise BackendError(f"there is no backend {name!r}: choose from 'cpu' and 'reference'")


def _checked(stage: str, graph: Graph) -> Graph:
    if dumping():
        dump(f"{stage}.txt", show(graph))
    verify(graph)
    return graph


def _report_fallbacks(placements: Mapping[Node, Placement], options: Options) -> None:
    listing = "".join(
        f"\n  {describe(node.sources)}: {'; '.join(placement.refusals)}"
        for node, placement in placements.items()
        if placement.backend.name not in options.backends
    )
    if listing and options.strict:
        raise UnsupportedError(f"strict is set, and no backend that was named runs:{listing}")
    if listing:
        warnings.warn(f"these nodes run on the slow reference backend:{listing}", stacklevel=4)
