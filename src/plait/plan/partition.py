"""Cuts a graph into clusters, each wholly on one backend."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.backends.protocol import Backend
from plait.errors import UnsupportedError
from plait.ir import Graph, Node, Value, describe
from plait.ops.host import HostOp


@dataclass(frozen=True)
class Placement:
    backend: Backend | None  # None is the host's virtual machine.
    refusals: tuple[str, ...]  # Why each backend before it declined.


@dataclass(frozen=True)
class Cluster:
    """A graph of its own, and the values of the whole graph that it reads and writes."""

    backend: Backend | None
    graph: Graph
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    nodes: tuple[Node, ...]


class _Home(NamedTuple):
    epoch: int
    stage: int
    backend: str


def place(graph: Graph, backends: Sequence[Backend]) -> dict[Node, Placement]:
    """Give each node to the first backend that supports it."""

    def first_taker(node: Node) -> Placement:
        refusals: list[str] = []
        for backend in backends:
            verdict = backend.supports(node)
            if verdict is True:
                return Placement(backend, tuple(refusals))
            refusals.append(f"{backend.name}: {verdict}")
        if isinstance(node.op, HostOp):
            return Placement(None, tuple(refusals))
        raise UnsupportedError(f"no backend runs {describe(node.sources)}: {'; '.join(refusals)}")

    return {node: first_taker(node) for node in graph.nodes}


def partition(graph: Graph, placements: Mapping[Node, Placement]) -> list[Cluster]:
    """The clusters, in an order in which they can run.

    A node's stage is the most changes of backend on any path to it. Stages never fall along a
    path and rise at each change, so no path leaves a stage's cluster and comes back to it. A node
    that defines symbols ends an epoch, and everything after it in the graph's order waits for it.
    """
    homes: dict[Node, _Home] = {}
    members: dict[_Home, list[Node]] = defaultdict(list)
    exported, epoch = {*graph.outputs, *graph.definitions}, 0
    for node in graph.nodes:
        backend = placements[node].backend
        name = backend.name if backend else ""
        before = (homes[value.node] for value in node.inputs if value.node)
        stages = (home.stage + (home.backend != name) for home in before if home.epoch == epoch)
        homes[node] = _Home(epoch, max(stages, default=0), name)
        epoch += isinstance(node.op, HostOp) and bool(node.op.defines)
        members[homes[node]].append(node)
        exported.update(v for v in node.inputs if v.node and homes[v.node] != homes[node])
    groups = (members[home] for home in sorted(members))
    return [_cut_out(nodes, placements[nodes[0]].backend, exported) for nodes in groups]


def _cut_out(nodes: Sequence[Node], backend: Backend | None, exported: set[Value]) -> Cluster:
    copies: dict[Value, Value] = {}
    reads: list[Value] = []
    for node in nodes:
        for value in node.inputs:
            if value not in copies and value.data is None:
                copies[value] = Value(value.type, name=value.name)
                reads.append(value)
        inputs = tuple(copies.get(value, value) for value in node.inputs)
        copy = Node(node.op, inputs, (value.type for value in node.outputs), node.sources)
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    writes = tuple(value for node in nodes for value in node.outputs if value in exported)
    graph = Graph(tuple(copies[v] for v in reads), tuple(copies[v] for v in writes))
    return Cluster(backend, graph, tuple(reads), writes, tuple(nodes))
