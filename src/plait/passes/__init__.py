"""Graph-to-graph passes that hold for every backend. Each is exact in real arithmetic."""

from plait.ir import Graph
from plait.passes import absorb, recognise, simplify
from plait.passes.rewrite import rewrite


def simplified(graph: Graph) -> Graph:
    return rewrite(graph, simplify.RULES)


def with_composites(graph: Graph) -> Graph:
    return rewrite(graph, recognise.RULES + simplify.RULES)


def with_norms_absorbed(graph: Graph) -> Graph:
    return rewrite(graph, simplify.RULES + absorb.RULES)
