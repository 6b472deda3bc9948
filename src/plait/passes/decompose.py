"""Replaces composites by their definitions, for a backend that does not run them whole."""

from __future__ import annotations

from collections.abc import Callable

from plait.ir import Graph, Node, Value
from plait.ops import Builder, Composite
from plait.passes.patterns import op
from plait.passes.rewrite import rewrite, rule


def decompose(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> Graph:
    @rule(op(Composite, name="composite"))
    def open_composite(b: Builder, root: Value, composite: Composite) -> Value | None:
        assert root.node
        return None if keep(root.node) else composite.decompose(b, *root.node.inputs)

    return rewrite(graph, [open_composite])
