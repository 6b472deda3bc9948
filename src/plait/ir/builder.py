"""Makes typed nodes, and makes each only once: common subexpressions never come to exist."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from plait.ir.checks import Check, Needs
from plait.ir.graph import Graph, Node, Op, Value
from plait.ir.source import Merger, Sources
from plait.ir.tally import Tally
from plait.ir.types import TensorType

# Constants up to this many elements are compared by content, larger ones by identity.
SMALL = 64


class GraphBuilder:
    """One with a `parent` builds a region, and captures the outer values that it is given."""

    def __init__(self, checks: Iterable[Check] = (), parent: Self | None = None) -> None:
        self.parent = parent
        # What the nodes made from now on are attributed to.
        self.sources: Sources = parent.sources if parent else ()
        self.matched: Merger | None = None  # During a rewrite, also to all that it replaces.
        self.tally: Tally = parent.tally if parent else Tally()
        self.depth: int = parent.depth + 1 if parent else 0
        self.tally.count_region(self.depth)
        self.checks = dict.fromkeys(checks)
        self.definitions: list[Value] = []
        self.captures: dict[Value, Value] = {}
        self._own: set[Value] = set()
        self._nodes: dict[tuple[Op, tuple[Value, ...], str], Node] = {}
        self._constants: dict[Hashable, Value] = {}

    @property
    def need(self) -> Needs:
        return Needs(self.sources, self.checks.setdefault)

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        if dtype is None:
            array = np.asarray(data)
        else:
            with np.errstate(over="ignore"):  # A limit such as 3e38 is infinity in float16.
                array = np.asarray(data, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else id(array)
        if key not in self._constants:
            self._constants[key] = Value(TensorType(array.dtype, array.shape), data=array)
        return self._constants[key]

    def node(self, op: Op, inputs: Sequence[Value], types: Iterable[TensorType]) -> Node:
        """The node for `op` on `inputs`, whose result types are already known."""
        self.tally.count_ops()
        operands = tuple(map(self._local, inputs) if self.parent else inputs)
        key = self._key(op, operands)
        origin = Merger(self.matched, self.sources) if self.matched else self.sources
        if node := self._nodes.get(key):
            node.origin = Merger(node.origin, origin)
        else:
            node = self._nodes[key] = Node(op, operands, types, origin)
            self._own.update(node.outputs)
        return node

    def existing(self, op: Op, *inputs: Value) -> Value | None:
        """The result of `op` on `inputs`, if that has been asked for already."""
        node = self._nodes.get(self._key(op, inputs))
        return node.output if node else None

    def apply(self, op: Op, *inputs: Value) -> Value:
        types = op.result_types(self.need, *(value.type for value in inputs))
        return self.node(op, inputs, types).output

    def graph(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        """A region's captures follow its `inputs`."""
        results = tuple(map(self._local, outputs))
        parameters = (*inputs, *self.captures.values())
        return Graph(parameters, results, tuple(self.checks), tuple(self.definitions))

    def parameter(self, type_: TensorType) -> Value:
        self._own.add(value := Value(type_))
        return value

    def is_outer(self, value: Value) -> bool:
        return self.parent is not None and value.data is None and value not in self._own

    def _key(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Op, tuple[Value, ...], str]:
        return op, inputs, self.sources[0].pin if self.sources else ""

    def _local(self, value: Value) -> Value:
        if self.is_outer(value) and value not in self.captures:
            self.captures[value] = self.parameter(value.type)
        return self.captures.get(value, value)
