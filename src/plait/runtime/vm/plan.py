"""A graph's plan: its clusters and the transfers between them, over numbered slots.

A slot holds one value on one device. Each is written once, so a task waits only for the writers of
what it reads, and for the symbols that it uses.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from plait.backends.device import Device
from plait.backends.protocol import Backend
from plait.ir import Graph, Node, Value


@dataclass(frozen=True)
class Placement:
    backend: Backend | None  # None is the host's virtual machine.
    reason: str = ""  # Why it is not on the first backend.
    pinned: bool = False
    strand: int = 0  # Nodes of different strands never share a cluster.


@dataclass(frozen=True, eq=False)
class Cluster:
    """Nodes of the whole graph, and the values that they read and write. The host's stand alone."""

    placements: Mapping[Node, Placement]  # In an order that can run.
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    definers: tuple[Node, ...]  # Of the symbols that it waits for.

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self.placements)

    @property
    def backend(self) -> Backend | None:
        return next(iter(self.placements.values())).backend

    @property
    def strand(self) -> int:
        return next(iter(self.placements.values())).strand

    @cached_property
    def graph(self) -> Graph:
        """The cluster as a graph of its own."""
        copies = {value: Value(value.type, name=value.name) for value in self.reads}
        for node in self.placements:
            inputs = tuple(copies.get(value, value) for value in node.inputs)
            copy = Node(node.op, inputs, (value.type for value in node.outputs), node.sources)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        return Graph(tuple(copies[v] for v in self.reads), tuple(copies[v] for v in self.writes))


class Slot(NamedTuple):
    value: Value
    device: Device


class Transfer(NamedTuple):
    """One of the two is the host."""

    source: Device
    target: Device


@dataclass(frozen=True)
class Task:
    work: Cluster | Transfer
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    after: tuple[int, ...]  # Earlier tasks.


@dataclass(frozen=True)
class Plan:
    graph: Graph
    slots: Sequence[Slot]  # The graph's inputs are the first.
    tasks: Sequence[Task]
    results: Sequence[int]


def ranks(after: Sequence[Sequence[int]], seconds: Sequence[float]) -> list[float]:
    """For each task, the longest time from its start to the end of all that waits for it."""
    found = list(seconds)
    for number in reversed(range(len(after))):
        for earlier in after[number]:
            found[earlier] = max(found[earlier], seconds[earlier] + found[number])
    return found
