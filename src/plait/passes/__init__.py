"""Graph-to-graph passes that hold for every backend. Each is exact in real arithmetic."""

from collections.abc import Sequence

from plait.ir import Graph
from plait.passes import absorb, recognise, simplify
from plait.passes.rewrite import Rule, rewrite


def simplified(graph: Graph, basics: Sequence[Rule] = simplify.RULES) -> Graph:
    return rewrite(graph, basics)


def with_composites(graph: Graph, basics: Sequence[Rule] = simplify.RULES) -> Graph:
    return rewrite(graph, (*recognise.RULES, *basics))


def with_norms_absorbed(graph: Graph, basics: Sequence[Rule] = simplify.RULES) -> Graph:
    return rewrite(graph, (*basics, *absorb.RULES))
