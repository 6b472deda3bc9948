"""Which outputs each part of a graph's work is for, so that a call can tell what it could skip."""

from __future__ import annotations

from collections import defaultdict

from plait.ir import Graph, Node
from plait.ops.cost import typical_bytes, typical_seconds
from plait.ops.host import HostCall

# Such as a dict for each row, which Python builds.
_HOST_SECONDS_PER_BYTE = 10e-9


def seconds_by_outputs(graph: Graph) -> dict[int, float]:
    """A guess at the time of the nodes that exactly these outputs need. Output i is bit i."""
    readers: dict[Node | None, int] = defaultdict(int)
    for position, value in enumerate(graph.outputs):
        readers[value.node] |= 1 << position
    seconds: dict[int, float] = defaultdict(float)
    for node in reversed(graph.nodes):
        seconds[readers[node]] += typical_seconds(node)
        if isinstance(node.op, HostCall):
            varying = (x for x in node.inputs if x.data is None)
            seconds[readers[node]] += _HOST_SECONDS_PER_BYTE * typical_bytes(varying)
        for value in node.inputs:
            readers[value.node] |= readers[node]
    return dict(seconds)
