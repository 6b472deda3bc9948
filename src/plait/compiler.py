"""The whole flow from an imported model to a program."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from plait import passes
from plait.backends.protocol import Backend
from plait.backends.registry import start
from plait.errors import UnsupportedError
from plait.ir import Graph, Module, describe, show, verify
from plait.ir.printer import dump, dumping
from plait.ops.host import Opaque
from plait.options import Options
from plait.plan.checks import schedule_checks
from plait.plan.partition import partition, place
from plait.runtime.host import host_action
from plait.runtime.machine import Instruction, Routine, checking, segment
from plait.runtime.program import Program


def compile_module(module: Module, options: Options, *, optimise: bool = True) -> Program:
    """Without `optimise`, the backends get the graph as it was imported."""
    backends = [start(name, options) for name in dict.fromkeys(options.backends)]
    compiler = Compiler(backends, options.strict, optimise)
    graph = compiler.optimise(module.graph)
    # Those that the inputs alone decide are reported in terms of the inputs.
    first = schedule_checks(graph)[None]
    routine = compiler.routine(
        replace(graph, checks=tuple(c for c in graph.checks if c not in first))
    )
    return Program(replace(module, graph=graph), routine, first)


class Compiler:
    def __init__(
        self, backends: Sequence[Backend], strict: bool = False, rewrite: bool = True
    ) -> None:
        self._named = {backend.name for backend in backends}
        self._backends = [*backends, start("reference", Options())]
        self._strict = strict
        self._rewrite = rewrite

    def optimise(self, graph: Graph) -> Graph:
        graph = _checked("imported", graph)
        if self._rewrite:
            graph = _checked("simplified", passes.simplified(graph))
            graph = _checked("composites", passes.with_composites(graph))
            graph = _checked("norms-absorbed", passes.with_norms_absorbed(graph))
        self._report_fallbacks(graph)
        return graph

    def routine(self, graph: Graph) -> Routine:
        checks = schedule_checks(graph)
        code = [Instruction(checking(checks[None]))] if checks[None] else []
        for cluster in partition(graph, place(graph, self._backends)):
            if backend := cluster.backend:
                executable = backend.compile(backend.prepare(cluster.graph))
                code.append(
                    Instruction(segment(cluster.graph, executable), cluster.reads, cluster.writes)
                )
                continue
            for node in cluster.nodes:
                action = host_action(node, self.routine, self._deferred)
                code.append(Instruction(action, node.inputs, node.outputs))
                if checks[node]:
                    code.append(Instruction(checking(checks[node])))
        return Routine(graph, code)

    def _deferred(self, graph: Graph) -> Routine:
        return self.routine(self.optimise(graph))

    def _report_fallbacks(self, graph: Graph) -> None:
        listing = "" if "reference" in self._named else "".join(self._fallbacks(graph))
        if listing and self._strict:
            raise UnsupportedError(f"strict is set, and no backend that was named runs:{listing}")
        if listing:
            warnings.warn(f"these nodes run on the slow reference backend:{listing}", stacklevel=5)

    def _fallbacks(self, graph: Graph) -> Iterator[str]:
        for node, placement in place(graph, self._backends).items():
            if isinstance(node.op, Opaque):
                yield f"\n  {describe(node.sources)}: {node.op.reason}"
            elif placement.backend is None:
                for region in node.op.regions:
                    yield from self._fallbacks(region)
            elif placement.backend.name not in self._named:
                yield f"\n  {describe(node.sources)}: {'; '.join(placement.refusals)}"


def _checked(stage: str, graph: Graph) -> Graph:
    if dumping():
        dump(f"{stage}.txt", show(graph))
    verify(graph)
    return graph
