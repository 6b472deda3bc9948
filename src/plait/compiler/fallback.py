"""Compiles a graph's clusters, and moves any that fails to the next backend."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from plait.backends.protocol import Backend, Executable
from plait.backends.recompiled import compile_cluster
from plait.compiler.partition import partition
from plait.compiler.placement import Placements, Policy
from plait.ir import Graph, Node
from plait.ir.source import listed, merge
from plait.runtime.vm.plan import Cluster
from plait.runtime.vm.steps import cause_of
from plait.support.errors import BackendError, InputError, warn
from plait.support.interrupts import reraise_interrupt


class ClusterCompiler:
    """One serves a whole model, so that each cause of failure is reported once."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._reported: set[tuple[Backend, str]] = set()

    @property
    def has_failures(self) -> bool:
        return bool(self._reported)

    def compile(
        self, graph: Graph, placements: Placements, policy: Policy
    ) -> tuple[list[Cluster], dict[Cluster, Executable]]:
        placements, compiled = dict(placements), dict[Hashable, Executable]()
        failures: dict[Node, dict[Backend, str]] = defaultdict(dict)
        while True:
            clusters, executables = partition(graph, placements), {}
            moved: dict[tuple[Backend, str], list[Node]] = defaultdict(list)
            for cluster in clusters:
                if not (backend := cluster.backend):
                    continue
                key = backend, cluster.nodes, cluster.writes
                try:
                    if key not in compiled:
                        compiled[key] = compile_cluster(backend, cluster.graph)
                    executables[cluster] = compiled[key]
                except InputError:
                    raise  # A setting is at fault, and not the cluster.
                except Exception as error:
                    reraise_interrupt(error)
                    cause = cause_of(error)
                    if self._strict or backend.name == "reference":
                        raise BackendError(_failure(backend, cluster.nodes, cause)) from error
                    moved[backend, cause] += cluster.nodes
            if not moved:
                return clusters, executables

            for (backend, cause), nodes in moved.items():
                for node in nodes:
                    failures[node][backend] = f"failed to compile: {cause}"
                    place = policy.choose(node, failures[node])
                    placements[node] = replace(place, strand=placements[node].strand)
                self._report(backend, cause, nodes, placements)

    def _report(self, backend: Backend, cause: str, nodes: list[Node], now: Placements) -> None:
        if (backend, cause) not in self._reported:
            self._reported.add((backend, cause))
            heirs = dict.fromkeys(now[node].backend for node in nodes)
            where = " and ".join(repr(heir.name) if heir else "the host" for heir in heirs)
            warn(f"{_failure(backend, nodes, cause)}. They run on {where} instead.")


def _failure(backend: Backend, nodes: Sequence[Node], cause: str) -> str:
    sources = merge(*(node.sources for node in nodes))
    return f"{backend.name!r} failed to compile {listed(sources)}: {cause}"
