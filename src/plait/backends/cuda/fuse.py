"""Gathers nodes into kernels. A kernel spans one shape, and may reduce along one set of its axes.

So a softmax, or a residual add with its norm, is one kernel without being known by name.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from plait import ops
from plait.backends.cuda.kernels.op_table import SPELLINGS
from plait.backends.cuda.kernels.readers import READERS
from plait.ir import Graph, Node, Shape, Value
from plait.ops.conversion import Widen

# Terms are written out by recursion, and Triton's time grows faster than their number.
_LONGEST = 96


@dataclass(eq=False)
class Group:
    place: int  # Of its last node in the graph's order, which is when it runs.
    shape: Shape
    axes: tuple[int, ...] = ()
    nodes: list[Node] = field(default_factory=list)  # The last first.
    stored: list[Value] = field(default_factory=list)

    @property
    def row(self) -> Shape:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.shape))

    def takes(self, node: Node, is_stored: bool) -> bool:
        shape = node.output.shape
        if len(self.nodes) >= _LONGEST:
            return False
        if isinstance(node.op, ops.Reduce):
            span = node.inputs[0].shape
            if self.axes:
                return (span, tuple(sorted(node.op.axes))) == (self.shape, self.axes)
            return self.shape in (span, shape)
        # What is smaller is computed again for each element, which is cheaper than a launch.
        return not is_stored or shape in (self.shape, self.row)

    def add(self, node: Node, is_stored: bool) -> None:
        if isinstance(node.op, ops.Reduce):
            self.shape, self.axes = node.inputs[0].shape, tuple(sorted(node.op.axes))
        self.nodes.append(node)
        self.stored += [node.output] * is_stored


def fuse(graph: Graph) -> dict[Node, Group]:
    """A node joins its first reader, and is stored too if there are others."""
    groups: dict[Node, Group] = {}
    # When each value is read, and by which group, if that could have it in registers.
    readers: dict[Value, set[tuple[int, Group | None]]] = defaultdict(set)
    for value in graph.outputs:
        readers[value].add((len(graph.nodes), None))
    for place, node in reversed(list(enumerate(graph.nodes))):
        reads, kind = readers[node.output], type(node.op)
        if kind is Widen:  # Every load widens.
            readers[node.inputs[0]] |= reads
            continue
        group = None
        if kind in SPELLINGS or kind in READERS:
            first, group = min(reads, key=lambda read: (read[0], read[1] is not None))
            is_stored = reads != {(first, group)}
            if not group or not group.takes(node, is_stored):
                group, is_stored = Group(place, node.output.shape), True
            group.add(node, is_stored)
            groups[node] = group
        read = group.place if group else place, group if kind in SPELLINGS else None
        for value in node.inputs:
            readers[value].add(read)
    return groups
