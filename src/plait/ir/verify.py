"""Checks a graph from first principles, so that a faulty pass is caught where it ran."""

from __future__ import annotations

from plait.ir.checks import Needs
from plait.ir.graph import Graph, Op
from plait.ir.types import TensorType

Inferred = dict[tuple[Op, tuple[TensorType, ...]], tuple[TensorType, ...]]


def verify(graph: Graph, known: Inferred | None = None) -> None:
    """Raise a `ModelError` that names the first node with an undefined input or a wrong type.

    Layers repeat, and most nodes outlast a pass, so what is inferred is kept in `known`.
    """
    defined, known = set(graph.inputs), {} if known is None else known
    for node in graph.nodes:
        need = Needs(node.sources, defer=lambda check: None)
        for value in node.inputs:
            # Spelling a type is slow, so messages are made only at need.
            if value not in defined and value.data is None:
                need.that(False, f"{value} is not defined")
        types = tuple(value.type for value in node.inputs)
        if (node.op, types) not in known:
            known[node.op, types] = node.op.result_types(need, *types)
        for value, type_ in zip(node.outputs, known[node.op, types], strict=True):
            if value.type != type_:
                need.that(False, f"{node.op.name} gives {type_}, not {value.type}")
        for region in node.op.regions:
            verify(region, known)
        defined.update(node.outputs)
    need = Needs((), defer=lambda check: None)
    for value in graph.outputs:
        need.that(value in defined or value.data is not None, f"output {value} is not defined")
