"""Places each of a graph's checks at the first moment when all its symbols have values."""

from __future__ import annotations

from collections import defaultdict

from plait.ir import Check, Graph, Node, dims
from plait.ops.host import HostOp


def schedule_checks(graph: Graph) -> defaultdict[Node | None, list[Check]]:
    """The checks that follow each node. Those under None come before any."""
    definers = [None, *(value.node for value in graph.definitions)]
    turns = {
        name: turn
        for turn, node in enumerate(definers)
        if node and isinstance(node.op, HostOp)
        for name in node.op.defines
    }
    placed: defaultdict[Node | None, list[Check]] = defaultdict(list)
    for check in graph.checks:
        names = (name for dim in (check.excess, *check.shown) for name in dims.symbols(dim))
        placed[definers[max((turns.get(name, 0) for name in names), default=0)]].append(check)
    return placed
