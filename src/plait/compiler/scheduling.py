"""Turns clusters into a plan: gives each value its slots, and adds the transfers between them."""

from __future__ import annotations

from collections.abc import Sequence

from plait.backends.device import HOST, Device
from plait.compiler.placement import Policy
from plait.compiler.region_devices import Ends, borders
from plait.ir import Graph, Node, Value
from plait.runtime.vm.plan import Cluster, Plan, Slot, Task, Transfer

_HOST_ONLY = Policy(())


def schedule(
    graph: Graph, clusters: Sequence[Cluster], policy: Policy = _HOST_ONLY, ends: Ends | None = None
) -> Plan:
    """By default the graph's inputs and outputs are on the host."""
    ends = ends or Ends.on_host(graph.inputs, graph.outputs)
    scheduler = _Scheduler(policy, list(map(Slot, graph.inputs, ends.inputs)))
    for cluster in clusters:
        scheduler.add_cluster(cluster)
    results = list(map(scheduler.fetch, graph.outputs, ends.outputs))
    return Plan(graph, list(scheduler.slots), scheduler.tasks, results)


class _Scheduler:
    def __init__(self, policy: Policy, inputs: Sequence[Slot]) -> None:
        self._policy = policy
        self.tasks: list[Task] = []
        self.slots = {slot: i for i, slot in enumerate(inputs)}
        self._origins: dict[Value, Device] = dict(inputs)
        self._writers: dict[int | Node, int] = {}  # The task of each slot, and of each definer.

    def add_cluster(self, cluster: Cluster) -> None:
        if backend := cluster.backend:
            reads = [self.fetch(value, backend.device(value.type)) for value in cluster.reads]
            writes = [Slot(value, backend.device(value.type)) for value in cluster.writes]
        else:
            (node,) = cluster.nodes
            ends = borders(node, self._policy).outer
            reads = list(map(self.fetch, node.inputs, ends.inputs))
            writes = list(map(Slot, node.outputs, ends.outputs))
            self._writers[node] = len(self.tasks)
        self._origins.update(writes)
        self._add(cluster, reads, writes, cluster.definers)

    def fetch(self, value: Value, device: Device) -> int:
        """The slot of a value on a device. The first reader there brings it, for all the others."""
        slot = Slot(value, device)
        if slot not in self.slots:
            if value.data is not None and device is HOST:
                return self.slots.setdefault(slot, len(self.slots))
            source = self._origins[value] if device is HOST else HOST
            self._add(Transfer(source, device), [self.fetch(value, source)], [slot], ())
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
