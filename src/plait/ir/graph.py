"""Ops, values, nodes and graphs, in SSA form. `plait.ops` defines the ops themselves.

A graph is whatever its outputs depend on. Nodes point only at their inputs, so dead code is
gone as soon as nothing points at it, and a pass makes a new graph without harming the old one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, cached_property
from typing import Any, Self, TypeVar, cast

from plait.ir import dims
from plait.ir.checks import Check, Needs
from plait.ir.dims import Poly, Shape, Sizes
from plait.ir.operators import Operators
from plait.ir.source import Merger, Sources, describe
from plait.ir.types import Array, DType, TensorType
from plait.support.errors import UnsupportedError

T = TypeVar("T")


@dataclass(frozen=True)
class Op(ABC):
    """An operation and its attributes. Equal ops on equal inputs give equal results."""

    @abstractmethod
    def infer(
        self, need: Needs, *inputs: Any, **kwargs: Any
    ) -> TensorType | tuple[TensorType, ...]:
        """Check the inputs' types, and give the type of each result."""

    def result_types(self, need: Needs, *inputs: TensorType) -> tuple[TensorType, ...]:
        inferred = self.infer(need, *inputs)
        types = inferred if isinstance(inferred, tuple) else (inferred,)
        for type_ in types:
            if type_.is_too_large:
                raise UnsupportedError(f"{describe(need.sources)}: {type_} is too large a tensor")
        return types

    def specialise(self, sizes: Sizes) -> Self:
        """This op with numbers in place of the symbolic dimensions among its attributes."""
        return _substitute(self, sizes)

    @property
    def is_static(self) -> bool:
        return not _polys(self)

    @property
    def symbols(self) -> set[str]:
        """The symbols among its attributes."""
        return set().union(*map(dims.symbols, _polys(self)))

    @property
    def regions(self) -> tuple[Graph, ...]:
        """The graphs inside it: a loop's body, or the branches of a choice."""
        return ()

    @property
    def name(self) -> str:
        return type(self).__name__


@cache
def _attributes(kind: type) -> tuple[str, ...]:
    """Those that count for equality, if it is a dataclass."""
    return tuple(each.name for each in fields(kind) if each.compare) if is_dataclass(kind) else ()


def _polys(value: object) -> list[Poly]:
    if isinstance(value, Poly):
        return [value]
    kind: type = type(value)
    parts = value if isinstance(value, tuple) else [getattr(value, x) for x in _attributes(kind)]
    return [poly for part in parts for poly in _polys(part)]


def _substitute(value: T, evaluate: Callable[[Poly], int]) -> T:
    result: Any = value
    if isinstance(value, Poly):
        result = evaluate(value)
    elif isinstance(value, tuple):
        result = tuple(_substitute(item, evaluate) for item in value)
    elif is_dataclass(value):
        names = (field.name for field in fields(value) if field.compare)
        changes = {name: _substitute(getattr(value, name), evaluate) for name in names}
        result = replace(result, **changes)
    return cast(T, result)


@dataclass(frozen=True, eq=False, repr=False)
class Value(Operators):
    """A node's result, a constant (with `data`), or a graph's input (with neither)."""

    type: TensorType
    node: Node | None = None
    data: Array | None = None
    name: str = ""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def scalar(self) -> float | None:
        """The number in a constant of one element, whatever its rank."""
        return self.data.item() if self.data is not None and self.data.size == 1 else None

    def depends_on(self, other: Value) -> bool:
        pending, seen = [self], {self}
        for each in pending:
            if each is other:
                return True
            fresh = [x for x in each.node.inputs if x not in seen] if each.node else []
            seen.update(fresh)
            pending += dict.fromkeys(fresh)
        return False

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else self.name or 'constant'}: {self.type}>"


class Node:
    def __init__(
        self,
        op: Op,
        inputs: tuple[Value, ...],
        types: Iterable[TensorType],
        sources: Sources | Merger,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.outputs = tuple(Value(type_, self) for type_ in types)
        self.origin = sources  # As `sources`, but perhaps not merged yet.

    @property
    def sources(self) -> Sources:
        origin = self.origin
        if isinstance(origin, Merger):
            origin = self.origin = origin.result()
        return origin

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def inner_nodes(self) -> Iterator[Node]:
        """Those in its regions, at any depth."""
        return (node for region in self.op.regions for node in region.all_nodes())


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    checks: tuple[Check, ...] = ()
    # A result of each node that gives symbols their values, in order. Whatever uses a symbol
    # depends on that node without pointing at it, so these are kept, and come first.
    definitions: tuple[Value, ...] = ()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The live nodes, each after those that it reads."""
        order: dict[Node, None] = {}
        stack = [
            (value.node, False) for value in reversed(self.definitions + self.outputs) if value.node
        ]
        while stack:
            node, ready = stack.pop()
            if ready:
                order[node] = None
            elif node not in order:
                stack.append((node, True))
                stack.extend((value.node, False) for value in reversed(node.inputs) if value.node)
        return tuple(order)

    def all_nodes(self) -> Iterator[Node]:
        """Those in its regions too."""
        for node in self.nodes:
            yield node
            for region in node.op.regions:
                yield from region.all_nodes()

    @property
    def symbols(self) -> set[str]:
        values = [*self.inputs, *(value for node in self.nodes for value in node.outputs)]
        sizes = {size for value in values for size in value.shape}
        sizes.update(dim for check in self.checks for dim in (check.excess, *check.shown))
        return set().union(
            *map(dims.symbols, sizes), *(op.symbols for op in {node.op for node in self.nodes})
        )

    def recipe(self) -> Sequence[object]:
        """For the cache: flat, since nodes and values point at each other, and in long chains."""
        read = (*self.outputs, *(value for node in self.nodes for value in node.inputs))
        given = dict.fromkeys([*self.inputs, *(value for value in read if not value.node)])
        values = [*given, *(value for node in self.nodes for value in node.outputs)]
        numbers = {value: number for number, value in enumerate(values)}
        rows = [
            (n.op, [numbers[x] for x in n.inputs], [y.type for y in n.outputs], n.sources)
            for n in self.nodes
        ]
        ends = [
            [numbers[x] for x in each] for each in (self.inputs, self.outputs, self.definitions)
        ]
        return _from_rows, list(given), rows, ends, self.checks

    def use_counts(self) -> Counter[Value]:
        """How often each value is read. Being an output counts."""
        return Counter([*self.outputs, *(value for node in self.nodes for value in node.inputs)])


def _from_rows(
    values: list[Value], rows: Sequence[Any], ends: Sequence[list[int]], checks: tuple[Check, ...]
) -> Graph:
    for op, reads, types, sources in rows:
        values += Node(op, tuple(values[number] for number in reads), types, sources).outputs
    inputs, outputs, definitions = (tuple(values[number] for number in each) for each in ends)
    return Graph(inputs, outputs, checks, definitions)
