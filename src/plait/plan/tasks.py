"""A graph's plan: its clusters and the transfers between them, over numbered slots.

A slot holds one value on one device. Each is written once, so a task waits only for the writers of
what it reads, and for the symbols that it uses.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.backends.device import HOST, Device
from plait.ir import Graph, Node, Value
from plait.plan.borders import Ends, borders
from plait.plan.partition import Cluster
from plait.plan.placement import Policy

_HOST_ONLY = Policy(())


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


class Plan:
    """The graph's inputs are the first slots. By default they and its outputs are on the host."""

    def __init__(
        self,
        graph: Graph,
        clusters: Sequence[Cluster],
        policy: Policy = _HOST_ONLY,
        ends: Ends | None = None,
    ) -> None:
        self.graph, self._policy = graph, policy
        ends = ends or Ends.on_host(graph.inputs, graph.outputs)
        self.tasks: list[Task] = []
        self.slots = {slot: i for i, slot in enumerate(map(Slot, graph.inputs, ends.inputs))}
        self.regions: dict[Node, Sequence[Ends]] = {}
        self._origins: dict[Value, Device] = dict(self.slots.keys())
        self._writers: dict[int | Node, int] = {}  # The task of each slot, and of each definer.
        for cluster in clusters:
            self._add_cluster(cluster)
        self.results = list(map(self._fetch, graph.outputs, ends.outputs))

    def _add_cluster(self, cluster: Cluster) -> None:
        if backend := cluster.backend:
            reads = [self._fetch(value, backend.device(value.type)) for value in cluster.reads]
            writes = [Slot(value, backend.device(value.type)) for value in cluster.writes]
        else:
            (node,) = cluster.nodes
            ends, self.regions[node] = borders(node, self._policy)
            reads = list(map(self._fetch, node.inputs, ends.inputs))
            writes = list(map(Slot, node.outputs, ends.outputs))
            self._writers[node] = len(self.tasks)
        self._origins.update(writes)
        self._add(cluster, reads, writes, cluster.definers)

    def _fetch(self, value: Value, device: Device) -> int:
        """The slot of a value on a device. The first reader there brings it, for all the others."""
        slot = Slot(value, device)
        if slot not in self.slots:
            if value.data is not None and device is HOST:
                return self.slots.setdefault(slot, len(self.slots))
            source = self._origins[value] if device is HOST else HOST
            self._add(Transfer(source, device), [self._fetch(value, source)], [slot], ())
        return self.slots[slot]

    def _add(
        self,
        work: Cluster | Transfer,
        reads: Sequence[int],
        writes: Sequence[Slot],
        definers: Sequence[Node],
    ) -> None:
        numbers = tuple(self.slots.setdefault(slot, len(self.slots)) for slot in writes)
        needs: list[int | Node] = [*reads, *definers]
        after = {self._writers[need] for need in needs if need in self._writers}
        self._writers.update(dict.fromkeys(numbers, len(self.tasks)))
        self.tasks.append(Task(work, tuple(reads), numbers, tuple(sorted(after))))


def ranks(after: Sequence[Sequence[int]], seconds: Sequence[float]) -> list[float]:
    """For each task, the longest time from its start to the end of all that waits for it."""
    found = list(seconds)
    for number in reversed(range(len(after))):
        for earlier in after[number]:
            found[earlier] = max(found[earlier], seconds[earlier] + found[number])
    return found
