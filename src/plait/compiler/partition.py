"""Cuts a graph into clusters, each wholly on one backend. The time is linear in the graph's size.

Clusters are formed in an order in which they can run, so no path leaves one and comes back to it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plait.backends.protocol import Backend
from plait.compiler.check_order import awaited_definers
from plait.compiler.placement import Placements, Policy
from plait.ir import Graph, Node, Poly, Value
from plait.ops import cost
from plait.runtime.vm.plan import Cluster, Placement


class _Home(NamedTuple):
    backend: Backend | None
    strand: int


def partition(graph: Graph, placements: Placements) -> list[Cluster]:
    """The clusters, in an order in which they can run."""
    awaited = awaited_definers(graph)
    followers: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    for node in graph.nodes:
        for earlier in {awaited.get(node), *(value.node for value in node.inputs)}:
            if earlier:
                followers[earlier].append(node)
    homes = {node: _Home(each.backend, each.strand) for node, each in placements.items()}
    numbers = _drain(followers, homes)
    _sink(followers, homes, numbers, kept={value.node for value in graph.outputs})

    groups: dict[int, Placements] = defaultdict(dict)
    exported = {*graph.outputs, *graph.definitions}
    for node in graph.nodes:
        groups[numbers[node]][node] = placements[node]
        exported.update(v for v in node.inputs if v.node and numbers[v.node] != numbers[node])
    return [_cluster(groups[number], exported, awaited) for number in sorted(groups)]


def _drain(
    followers: Mapping[Node, Sequence[Node]], homes: Mapping[Node, _Home]
) -> dict[Node, int]:
    """Number the clusters: each takes all that one home can run, given those before it.

    The next home is the one whose ready nodes have the most changes of home still ahead.
    """
    changes: dict[Node, int] = {}
    waiting = dict.fromkeys(followers, 0)
    for node in reversed(list(followers)):
        ahead = (changes[later] + (homes[later] != homes[node]) for later in followers[node])
        changes[node] = max(ahead, default=0)
        for later in followers[node]:
            waiting[later] += 1

    ready: dict[_Home, list[Node]] = defaultdict(list)
    urgency: dict[_Home, int] = {}

    def release(node: Node) -> None:
        ready[homes[node]].append(node)
        urgency[homes[node]] = max(urgency.get(homes[node], 0), changes[node])

    for node in followers:
        if not waiting[node]:
            release(node)
    numbers: dict[Node, int] = {}
    while urgency:
        home, first = max(urgency, key=urgency.__getitem__), len(numbers)
        for node in ready[home]:  # It grows meanwhile.
            numbers[node] = first if home.backend else len(numbers)
            for later in followers[node]:
                waiting[later] -= 1
                if not waiting[later]:
                    release(later)
        del ready[home], urgency[home]
    return numbers


def _sink(
    followers: Mapping[Node, Sequence[Node]],
    homes: Mapping[Node, _Home],
    numbers: dict[Node, int],
    kept: set[Node | None],
) -> None:
    """Draining computes all as early as it can. What grows is better made where it is read."""
    for node in reversed(list(followers)):
        readers, home = followers[node], homes[node]
        if node in kept or not home.backend or not readers or homes[readers[0]] != home:
            continue
        target = numbers[readers[0]]
        if target != numbers[node] and all(numbers[reader] == target for reader in readers):
            computed = (value for value in set(node.inputs) if value.data is None)
            if cost.typical_bytes(computed) <= cost.typical_bytes(node.outputs):
                numbers[node] = target


def _cluster(placements: Placements, exported: set[Value], awaited: Mapping[Node, Node]) -> Cluster:
    inputs = (value for node in placements for value in node.inputs)
    reads = dict.fromkeys(v for v in inputs if v.data is None and v.node not in placements)
    writes = (value for node in placements for value in node.outputs if value in exported)
    definers = dict.fromkeys(awaited[node] for node in placements if node in awaited)
    return Cluster(placements, tuple(reads), tuple(writes), tuple(definers))


def without_slivers(clusters: Sequence[Cluster], policy: Policy) -> Placements:
    """New places for the nodes of clusters that are too small to pay for their boundaries.

    A neighbour takes them only if it is there by the order of preference, and not by a pin alone.
    """
    owners = {value: cluster for cluster in clusters for value in cluster.writes}
    neighbours: dict[Cluster, dict[Cluster, None]] = defaultdict(dict)
    for cluster in clusters:
        for owner in filter(None, map(owners.get, cluster.reads)):
            neighbours[cluster][owner] = neighbours[owner][cluster] = None
    hosts = {
        cluster
        for cluster in clusters
        if cluster.backend in policy.named
        and not all(each.pinned for each in cluster.placements.values())
    }

    moves: Placements = {}
    settled: set[Cluster] = set()
    seconds = {cluster: sum(map(cost.typical_seconds, cluster.nodes)) for cluster in neighbours}
    for cluster in sorted(seconds, key=seconds.__getitem__):
        fixed = any(each.pinned for each in cluster.placements.values())
        # One whose sizes vary may turn out to be large.
        varies = any(isinstance(n, Poly) for v in cluster.reads + cluster.writes for n in v.shape)
        if fixed or varies or cluster in settled or not cluster.backend:
            continue
        for host in neighbours[cluster]:
            backend = host.backend
            if host not in hosts or not backend or backend is cluster.backend:
                continue
            spent = seconds[cluster] + backend.seconds_per_node * len(cluster.placements)
            if spent < cost.BOUNDARY_SECONDS and not any(
                policy.refusal(backend, node) for node in cluster.placements
            ):
                reason = f"{cluster.backend.name}: too small a cluster to pay for its boundary"
                place = Placement(backend, reason, strand=host.strand)
                moves.update(dict.fromkeys(cluster.placements, place))
                hosts.discard(cluster)
                settled.add(host)
                break
    return moves
