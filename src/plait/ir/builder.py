"""Makes typed nodes, and makes each only once: common subexpressions never come to exist."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from plait.ir.checks import Check, Needs
from plait.ir.graph import Graph, Node, Value
from plait.ir.op import Op
from plait.ir.source import Sources, merge
from plait.ir.types import TensorType

# Constants up to this many elements are compared by content, larger ones by identity.
SMALL = 64


class GraphBuilder:
    def __init__(self, checks: Iterable[Check] = ()) -> None:
        self.sources: Sources = ()  # What the nodes made from now on are attributed to.
        self.checks = dict.fromkeys(checks)
        self._nodes: dict[tuple[Op, tuple[Value, ...]], Node] = {}
        self._constants: dict[Hashable, Value] = {}

    @property
    def need(self) -> Needs:
        return Needs(self.sources, self.checks.setdefault)

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        with np.errstate(over="ignore"):  # A limit such as 3e38 is infinity in float16.
            array = np.asarray(data, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else id(array)
        if key not in self._constants:
            self._constants[key] = Value(TensorType(array.dtype, array.shape), data=array)
        return self._constants[key]

    def node(self, op: Op, inputs: Sequence[Value], types: Iterable[TensorType]) -> Node:
        """The node for `op` on `inputs`, whose result types are already known."""
        key = (op, tuple(inputs))
        if existing := self._nodes.get(key):
            existing.sources = merge(existing.sources, self.sources)
        else:
            self._nodes[key] = Node(*key, types, self.sources)
        return self._nodes[key]

    def apply(self, op: Op, *inputs: Value) -> Value:
        types = op.result_types(self.need, *(value.type for value in inputs))
        return self.node(op, inputs, types).output

    def graph(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        return Graph(tuple(inputs), tuple(outputs), tuple(self.checks))
