"""Finds the arithmetic on shapes, counters and conditions, whose results the host waits for."""

from __future__ import annotations

from plait.ir import Graph, Node
from plait.ir.builder import SMALL
from plait.ops.host import HostOp


def steering_nodes(graph: Graph, is_region: bool) -> set[Node]:
    """Those from small integers to small integers, on the way to one of the host's ops."""
    awaited = set(graph.outputs if is_region else ())
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, HostOp):
            awaited.update(node.inputs)
        elif node.output in awaited and is_shape_arithmetic(node):
            awaited.update(node.inputs)
            found.add(node)
    return found


def is_shape_arithmetic(node: Node) -> bool:
    return all(
        value.dtype.kind in "biu" and isinstance(size := value.type.size, int) and size <= SMALL
        for value in node.inputs + node.outputs
    )
