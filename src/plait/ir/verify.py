"""Checks a graph from first principles, so that a faulty pass is caught where it ran."""

from __future__ import annotations

from plait.ir.checks import Needs
from plait.ir.graph import Graph


def verify(graph: Graph) -> None:
    """Raise a `ModelError` that names the first node with an undefined input or a wrong type."""
    defined = set(graph.inputs)
    for node in graph.nodes:
        need = Needs(node.sources, defer=lambda check: None)
        for value in node.inputs:
            need.that(value in defined or value.data is not None, f"{value} is not defined")
        inferred = node.op.result_types(need, *(value.type for value in node.inputs))
        for value, type_ in zip(node.outputs, inferred, strict=True):
            need.that(value.type == type_, f"{node.op.name} gives {type_}, not {value.type}")
        for region in node.op.regions:
            verify(region)
        defined.update(node.outputs)
    need = Needs((), defer=lambda check: None)
    for value in graph.outputs:
        need.that(value in defined or value.data is not None, f"output {value} is not defined")
