"""Finds the large independent branches of a graph, which the parallel executor runs at once.

A branch is a node with all that only it needs: a subtree of the post-dominator tree.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import combinations

from plait.ir import Graph, Node
from plait.ops import cost

# A branch is worth a thread if it is this much of the whole, and outlasts the hand-over.
_LEAST_SHARE, _LEAST_SECONDS = 0.05, 100e-6


def strands(graph: Graph) -> dict[Node, int]:
    """A number for each node: that of the innermost such branch around it, or zero."""
    tree = _PostDominators(graph)
    seconds: dict[Node | None, float] = defaultdict(float)
    for node in graph.nodes:
        seconds[node] += cost.typical_seconds(node)
        seconds[tree.parents[node]] += seconds[node]
    least = max(_LEAST_SHARE * seconds[None], _LEAST_SECONDS)
    families = defaultdict(list)
    for node in graph.nodes:
        if seconds[node] >= least:
            families[tree.parents[node]].append(node)
    pairs = [pair for family in families.values() for pair in combinations(family, 2)]

    bits = {root: 1 << i for i, root in enumerate(dict.fromkeys(r for pair in pairs for r in pair))}
    needs: dict[Node | None, int] = {None: 0}
    for node in graph.nodes:
        needs[node] = bits.get(node, 0)
        for value in node.inputs:
            needs[node] |= needs[value.node]
    roots = {root for a, b in pairs if not needs[b] & bits[a] for root in (a, b)}

    numbers: dict[Node | None, int] = {None: 0}
    for node in reversed(graph.nodes):
        numbers[node] = bits[node].bit_length() if node in roots else numbers[tree.parents[node]]
    return {node: numbers[node] for node in graph.nodes}


class _PostDominators:
    """Each node's parent is the nearest through which all its paths pass. None is the exit."""

    def __init__(self, graph: Graph) -> None:
        self.parents: dict[Node | None, Node | None] = {None: None}
        self.parents.update((value.node, None) for value in graph.outputs + graph.definitions)
        self._depths: dict[Node | None, int] = {None: 0}
        self._leaps: dict[Node | None, Node | None] = {None: None}
        for node in reversed(graph.nodes):
            self._attach(node)
            for earlier in filter(None, (value.node for value in node.inputs)):
                self.parents[earlier] = self._meet(self.parents.get(earlier, node), node)

    def _attach(self, node: Node) -> None:
        """Leaps of skew-binary lengths reach any ancestor in logarithmic time."""
        depths, parent = self._depths, self.parents[node]
        once = self._leaps[parent]
        twice = self._leaps[once]
        alike = depths[parent] - depths[once] == depths[once] - depths[twice]
        depths[node], self._leaps[node] = depths[parent] + 1, twice if alike else parent

    def _meet(self, a: Node | None, b: Node | None) -> Node | None:
        depths, leaps, parents = self._depths, self._leaps, self.parents
        a, b = sorted((a, b), key=depths.__getitem__)
        while depths[b] > depths[a]:
            b = leaps[b] if depths[leaps[b]] >= depths[a] else parents[b]
        while a is not b:
            a, b = (parents[a], parents[b]) if leaps[a] is leaps[b] else (leaps[a], leaps[b])
        return a
