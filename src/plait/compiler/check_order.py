"""Symbols that data decides order a graph's work: checks and nodes wait for their values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from plait.ir import Check, Dim, Graph, Node, Op, dims
from plait.ops.host import HostOp


class _Definers:
    """The nodes that give symbols their values. They run in this order."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = [None, *(value.node for value in graph.definitions)]
        self._turns = {
            name: turn
            for turn, node in enumerate(self.nodes)
            if node and isinstance(node.op, HostOp)
            for name in node.op.defines
        }

    def turn(self, names: Iterable[str]) -> int:
        """When the last of these symbols gets its value. Zero is before any node runs."""
        return max((self._turns.get(name, 0) for name in names), default=0)


def schedule_checks(graph: Graph) -> defaultdict[Node | None, list[Check]]:
    """The checks that follow each node. Those under None come before any."""
    definers = _Definers(graph)
    placed: defaultdict[Node | None, list[Check]] = defaultdict(list)
    for check in graph.checks:
        turn = definers.turn(dims.symbols(check.excess))
        if any(definers.turn(dims.symbols(dim)) > turn for dim in check.shown):
            # Nodes rely on it from this turn on, so it cannot wait for the numbers of its message.
            text = check.complaint.format(*check.shown).replace("{", "{{").replace("}", "}}")
            check = replace(check, complaint=text, shown=())
        placed[definers.nodes[turn]].append(check)
    return placed


def awaited_definers(graph: Graph) -> dict[Node, Node]:
    """For each node that needs such a symbol, the last definer that must have run before it."""
    if not graph.definitions:
        return {}
    definers = _Definers(graph)

    @cache
    def turn(user: Op | Dim) -> int:
        return definers.turn(user.symbols if isinstance(user, Op) else dims.symbols(user))

    awaited, passed = {}, 0
    for node in graph.nodes:
        if isinstance(node.op, HostOp):
            # What it runs may use any symbol so far. This also keeps the definers in order.
            latest, passed = passed, passed + bool(node.op.defines)
        else:
            sizes = (size for value in node.inputs + node.outputs for size in value.shape)
            latest = max(map(turn, (node.op, *sizes)))
        if definer := definers.nodes[latest]:
            awaited[node] = definer
    return awaited
