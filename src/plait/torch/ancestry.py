"""Walks back through an ATen graph without recursion, since a chain of views has no bound."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import fx


def ancestry(nodes: Iterable[fx.Node], is_known: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The nodes and all that they need, in the graph's order, short of those that are known."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and not is_known(node):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)
