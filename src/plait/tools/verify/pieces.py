"""Chooses runs of a model's nodes, which each format's cutter makes into models of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from plait.ir import Array, Module
from plait.ir.source import Wiring

Tensors: TypeAlias = Mapping[str, Array]
M = TypeVar("M")


@dataclass(frozen=True)
class Piece(Generic[M]):
    model: M  # In the form that its format's own runtime needs.
    feeds: Tensors
    nodes: Sequence[Wiring]
    outputs: Sequence[str]

    def leading_to(self, tensor: str) -> list[Wiring]:
        """The nodes that a tensor depends on, which end with the one that writes it."""
        needed, found = {tensor}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.writes):
                found.append(node)
                needed.update(node.reads)
        return found[::-1]


class Cutter(ABC, Generic[M]):
    """A piece is fed those of its operands that are known, and computes the others itself."""

    def __init__(
        self, nodes: Sequence[Wiring], outputs: Mapping[str, str], hidden: Collection[str] = ()
    ) -> None:
        """`outputs` has the tensor behind each of the model's. No piece gives a `hidden` one."""
        self.nodes, self.outputs, self._hidden = nodes, outputs, hidden
        self._writers = {name: i for i, node in enumerate(nodes) for name in node.writes}
        self._last_reads = {name: i for i, node in enumerate(nodes) for name in node.reads}
        self._last_reads |= dict.fromkeys(outputs.values(), len(nodes))

    @abstractmethod
    def imported(self, piece: Piece[M]) -> Module: ...

    @abstractmethod
    def _cut(
        self, nodes: Sequence[Wiring], outputs: Sequence[str], known: Tensors
    ) -> tuple[M, Tensors]:
        """The model and its feeds."""

    def _may_be_fed(self, tensor: str) -> bool:
        return True

    def by_tensor(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """The whole model's results, under the names that pieces give them."""
        return {tensor: results[name] for name, tensor in self.outputs.items()}

    def exposed(self) -> Piece[M]:
        """The whole model, with every tensor that a node writes as an output."""
        return self._piece(self.nodes, [*self._writers, *self.outputs.values()], {})

    def single(self, index: int, known: Tensors) -> Piece[M]:
        """One node, which reads the `known` tensors."""
        node = self.nodes[index]
        return self._piece(self._completed(index, index + 1, known), node.writes, known)

    def span(self, start: int, stop: int, known: Tensors) -> Piece[M]:
        """A run of nodes. It gives only what outlives it, so it fuses as the whole model does."""
        nodes = self._completed(start, stop, known)
        written = (name for node in nodes for name in node.writes)
        return self._piece(
            nodes, [n for n in written if self._last_reads.get(n, -1) >= stop], known
        )

    def _completed(self, start: int, stop: int, known: Tensors) -> list[Wiring]:
        """These nodes, after those that make what cannot be fed to them, such as sequences."""
        chosen = set(range(start, stop))
        pending = list(chosen)
        while pending:
            reads = self.nodes[pending.pop()].reads
            missing = (name for name in reads if name not in known or not self._may_be_fed(name))
            earlier = {self._writers[name] for name in missing if name in self._writers} - chosen
            chosen |= earlier
            pending += earlier
        return [self.nodes[index] for index in sorted(chosen)]

    def _piece(self, nodes: Sequence[Wiring], names: Sequence[str], known: Tensors) -> Piece[M]:
        outputs = [name for name in dict.fromkeys(names) if name not in self._hidden]
        return Piece(*self._cut(nodes, outputs, known), nodes, outputs)


def operands(nodes: Sequence[Wiring], outputs: Sequence[str]) -> list[str]:
    """What these nodes and outputs read, and none of the nodes writes."""
    written = {name for node in nodes for name in node.writes}
    read = [*(name for node in nodes for name in node.reads), *outputs]
    return list(dict.fromkeys(name for name in read if name not in written))


def independent_of_data(
    nodes: Sequence[Wiring], weights: Collection[str], measuring: Collection[str]
) -> set[str]:
    """What the weights and the inputs' shapes alone decide. `measuring` ops read only shapes."""
    fixed = set(weights)
    for node in nodes:
        if node.source.op_type in measuring or fixed.issuperset(node.reads):
            fixed.update(node.writes)
    return fixed
