"""Concatenations and slices between clusters, which need no kernel if they are contiguous."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from plait import ops
from plait.backends.device import HOST
from plait.compiler.placement import Placements
from plait.ir import Graph, Node, Value
from plait.ops import cost
from plait.runtime.vm.plan import Cluster, Placement

# Copying less than this takes no longer than a step of the host's.
_LEAST_BYTES = 16 << 10


def as_views(graph: Graph, clusters: Sequence[Cluster]) -> Placements:
    """Places on the host for such nodes. Within a cluster, they are its backend's business."""
    homes = {node: cluster for cluster in clusters for node in cluster.nodes}
    readers: dict[Value, set[Cluster]] = defaultdict(set)
    for node, cluster in homes.items():
        for value in node.inputs:
            readers[value].add(cluster)

    def are_beside(node: Node, others: Collection[Cluster | None]) -> bool:
        return homes[node] not in others and all(
            other and other.backend and other.backend.device(node.output.type) is HOST
            for other in (homes[node], *others)
        )

    results, views = set(graph.outputs), Placements()
    for node, cluster in homes.items():
        match node.op:
            case ops.Concat(axis=axis):
                others = {homes[value.node] if value.node else None for value in node.inputs}
                reason = "its parts are written in place"
            case ops.Slice(axis=axis, step=1) if node.output not in results:
                others, reason = {*readers[node.output]}, "it is a view"
            case _:
                continue
        place, y = cluster.placements[node], node.output
        is_contiguous = all(size == 1 for size in y.shape[:axis])
        is_large = cost.typical_bytes([y]) >= _LEAST_BYTES
        if is_contiguous and is_large and not place.pinned and are_beside(node, others):
            views[node] = Placement(None, reason, strand=place.strand)
    return views
