"""Fences: identities that no pattern sees through, which keep rewrites from merging two nodes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace

from plait.ir import BOX, Array, Graph, Needs, Node, TensorType, Value
from plait.ops import Builder, Movement
from plait.ops.control import Nested
from plait.passes.patterns import op, var
from plait.passes.rewrite import rewrite, rule


class Fence(Movement):
    def infer(self, need: Needs, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


def fenced(graph: Graph, side: Callable[[Node], Hashable]) -> Graph:
    """With a fence on each edge between two sides. Constants still fold through it."""
    sides = {node: side(node) for node in graph.nodes}
    rebuilt: dict[Value, Value] = {}

    def read(value: Value, reader: Node) -> Value:
        new, writer = rebuilt.get(value, value), value.node
        if writer and writer.inputs and value.type != BOX and sides[writer] != sides[reader]:
            return Node(Fence(), (new,), [value.type], ()).output
        return new

    for node in graph.nodes:
        kind, inputs = node.op, tuple(read(value, node) for value in node.inputs)
        if isinstance(kind, Nested):
            kind = replace(kind, graphs=tuple(fenced(region, side) for region in kind.regions))
        copy = Node(kind, inputs, (value.type for value in node.outputs), node.sources)
        rebuilt.update(zip(node.outputs, copy.outputs, strict=True))
    return replace(
        graph,
        outputs=tuple(rebuilt.get(value, value) for value in graph.outputs),
        definitions=tuple(rebuilt[value] for value in graph.definitions),
    )


@rule(op(Fence, var("x")))
def _drop_fence(b: Builder, x: Value) -> Value:
    return x


def unfenced(graph: Graph) -> Graph:
    return rewrite(graph, [_drop_fence])
