"""Gathers element-wise ops into single loops, or into the epilogue of the op that feeds them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from plait.backends.cpu.formula import Formula, Fused, Literal, Term
from plait.backends.cpu.kernels.elementwise import LOWERINGS
from plait.backends.cpu.lowering import RULES
from plait.ir import Graph, Node, Value
from plait.ir.source import merge
from plait.ops.control import Nested

# LLVM's time grows faster than a loop's length, and by here memory has long ceased to matter.
_LONGEST = 256


@dataclass(eq=False)
class _Group:
    root: Node
    anchor: Node | None = None
    members: list[Node] = field(default_factory=list)  # The element-wise ones, last first.

    def has_room(self, elementwise: bool) -> bool:
        return len(self.members) < _LONGEST if elementwise else self.anchor is None


def fuse(graph: Graph) -> Graph:
    groups = _group(graph)
    rebuilt: dict[Value, Value] = {}
    for node in graph.nodes:
        group = groups.get(node)
        if group and group.root is not node:
            continue
        op, inputs, sources = node.op, list(node.inputs), node.sources
        if isinstance(op, Nested):
            op = replace(op, graphs=tuple(map(fuse, op.regions)))
        if group:
            op, inputs = _as_op(group)
            sources = merge(*(n.sources for n in [group.anchor, *group.members[::-1]] if n))
        arguments = tuple(rebuilt.get(value, value) for value in inputs)
        copy = Node(op, arguments, (value.type for value in node.outputs), sources)
        rebuilt.update(zip(node.outputs, copy.outputs, strict=True))
    return Graph(graph.inputs, tuple(rebuilt.get(v, v) for v in graph.outputs), graph.checks)


def _group(graph: Graph) -> dict[Node, _Group]:
    """A node joins a group that holds all its readers, so nothing is ever computed twice."""
    groups: dict[Node, _Group] = {}
    # None stands for a reader that needs the value in memory.
    readers: dict[Value, set[_Group | None]] = defaultdict(set, {v: {None} for v in graph.outputs})
    for node in reversed(graph.nodes):
        elementwise = type(node.op) in LOWERINGS
        if elementwise or RULES[type(node.op)].takes_epilogue:
            group, *others = readers[node.output]
            joins = group and not others and group.root.output.shape == node.output.shape
            if not group or not joins or not group.has_room(elementwise):
                group = _Group(node)
            if elementwise:
                group.members.append(node)
            else:
                group.anchor = node
            groups[node] = group
        for value in node.inputs:
            readers[value].add(groups[node] if elementwise else None)
    return groups


def _as_op(group: _Group) -> tuple[Fused, list[Value]]:
    members, anchor = group.members[::-1], group.anchor
    computed = dict.fromkeys(node.output for node in members)
    seed = [anchor.output] if anchor else []
    read = dict.fromkeys(v for node in members for v in node.inputs if v.scalar is None)
    operands = [value for value in read if value not in computed and value not in seed]
    slots = {value: slot for slot, value in enumerate([*seed, *operands, *computed])}

    def argument(value: Value) -> int | Literal:
        if value in slots:
            return slots[value]
        assert value.data is not None
        return Literal(value.dtype, value.data.tobytes())

    formula = Formula(tuple(Term(node.op, tuple(map(argument, node.inputs))) for node in members))
    inputs = anchor.inputs if anchor else ()
    fused = Fused(anchor.op if anchor else None, len(inputs), formula, group.root.output.type)
    return fused, [*inputs, *operands]
