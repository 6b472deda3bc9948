"""Replaces composites by their definitions, for a backend that does not run them whole."""

from __future__ import annotations

from collections.abc import Callable

from plait.ir import Graph, Node, Value
from plait.ops import Builder, Composite
from plait.passes.patterns import op
from plait.passes.rewrite import rewrite, rule
from plait.passes.widen import in_float32


def decompose(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> Graph:
    @rule(op(Composite, name="composite"))
    def open_composite(b: Builder, root: Value, composite: Composite) -> Value | None:
        assert root.node
        if keep(root.node):
            return None
        # One on float16 rounds once, and not at each of its steps.
        return in_float32(b, root) or composite.decompose(b, *root.node.inputs)

    return rewrite(graph, [open_composite])
