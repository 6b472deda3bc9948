"""For measured placement: the pieces that are timed, and their schedule by earliest finish time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import TypeAlias

from plait import ops
from plait.backends.protocol import Backend
from plait.compiler.partition import partition
from plait.compiler.placement import Policy
from plait.ir import Graph, Node, Value
from plait.ops import cost
from plait.runtime.vm.plan import Cluster, Placement, ranks

# About how many runs of equal work a graph is cut into. More would lose fusions at every cut.
STRETCHES = 16

# Of one piece, on each backend that can run it. The key None is the host.
Seconds: TypeAlias = Mapping[Backend | None, float]


def pieces(graph: Graph, policy: Policy, strands: Mapping[Node, int]) -> list[Cluster]:
    """Clusters in each of which all nodes have the same choice of backends."""
    stretches = _stretches(graph)
    kinds: dict[Hashable, int] = {}
    placements = {}
    for node, first in policy.place(graph).items():
        takers = tuple(not policy.refusal(backend, node) for backend in policy.named)
        kind = stretches[node], strands.get(node), first.pinned or takers
        placements[node] = Placement(first.backend, strand=kinds.setdefault(kind, len(kinds)))
    return partition(graph, placements)


def _stretches(graph: Graph) -> dict[Node, int]:
    """Cuts fall before products, where they part no fusion, and where the least data crosses."""
    nodes = graph.nodes
    last_read = {value: position for position, node in enumerate(nodes) for value in node.inputs}
    changes = [0] * (len(nodes) + 1)
    for position, node in enumerate(nodes):
        for value in node.outputs:
            changes[position + 1] += (size := cost.typical_bytes([value]))
            changes[last_read.get(value, position) + 1] -= size
    crossing = list(accumulate(changes))

    spent = [0, *accumulate(map(cost.typical_seconds, nodes))]
    choices = defaultdict(list)
    for position, node in enumerate(nodes):
        mark = round(STRETCHES * spent[position] / spent[-1]) if spent[-1] else 0
        if 0 < mark < STRETCHES and isinstance(node.op, ops.MatMul | ops.Conv | ops.Attention):
            choices[mark].append(position)
    cuts = {min(positions, key=crossing.__getitem__) for positions in choices.values()}
    return dict(zip(nodes, accumulate(int(i in cuts) for i in range(len(nodes))), strict=True))


def earliest_finish(
    clusters: Sequence[Cluster],
    seconds: Sequence[Seconds],
    crossing: Callable[[Value, Backend | None, Backend | None], float],
    resource: Callable[[Backend | None], Hashable],
) -> list[Backend | None]:
    """Give each piece, the most urgent first, to the backend on which it would end soonest.

    `crossing` is the time to bring a value from one backend to another. Backends with the same
    `resource` take turns.
    """
    owners = {node: number for number, cluster in enumerate(clusters) for node in cluster.nodes}
    after = [
        [owners[node] for node in (*cluster.definers, *(v.node for v in cluster.reads)) if node]
        for cluster in clusters
    ]
    urgency = ranks(after, [sum(times.values()) / len(times) for times in seconds])
    chosen: dict[int, Backend | None] = {}
    ends: dict[int, float] = {}
    free: dict[Hashable, float] = defaultdict(float)

    def finish(number: int, backend: Backend | None) -> float:
        start = max((ends[earlier] for earlier in after[number]), default=0)
        moves = sum(
            crossing(value, chosen[owners[value.node]] if value.node else None, backend)
            for value in clusters[number].reads
        )
        return max(start, free[resource(backend)]) + moves + seconds[number][backend]

    for number in sorted(range(len(clusters)), key=lambda number: -urgency[number]):
        options = {backend: finish(number, backend) for backend in seconds[number]}
        best = chosen[number] = min(options, key=options.__getitem__)
        ends[number] = free[resource(best)] = options[best]
    return [chosen[number] for number in range(len(clusters))]
