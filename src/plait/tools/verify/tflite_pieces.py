"""Pieces of a TFLite model: its entry point, with fewer operators and other inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from plait.frontends.tflite.contents import Operator, Signature, Tensor
from plait.frontends.tflite.importer import entry_point, import_entry
from plait.frontends.tflite.reader import read
from plait.frontends.tflite.structure import Structure
from plait.ir import Module
from plait.ir.source import Wiring
from plait.tools.verify.pieces import Cutter, Piece, Tensors, independent_of_data, operands

_ON_RESOURCES = ("CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE")


class Excerpt(NamedTuple):
    """The indices of what a piece takes from a subgraph of the file."""

    subgraph: int
    operators: list[int]
    inputs: list[int]
    outputs: list[int]


class TfliteCutter(Cutter[Excerpt]):
    def __init__(self, content: bytes, signature: str | None, feeds: Tensors) -> None:
        self.content, self._contents = content, read(content)
        entry = entry_point(self._contents, signature)
        self._subgraph = subgraph = entry.subgraph
        self._feeds = {entry.inputs[name].name: array for name, array in feeds.items()}
        structure = Structure(self._contents.subgraphs, subgraph)
        live = structure.live(subgraph, list(entry.outputs.values()))
        nodes = list(_wiring(structure, live))
        places = {operator: place for place, operator in enumerate(subgraph.operators)}
        self._places = {id(node): places[each] for node, each in zip(nodes, live, strict=True)}
        self._indices = {tensor.name: index for index, tensor in enumerate(subgraph.tensors)}

        shown = {tensor.name for tensor in subgraph.tensors if not tensor.is_internal}
        hidden = {name for node in nodes for name in node.writes} - shown
        super().__init__(nodes, {name: t.name for name, t in entry.outputs.items()}, hidden)
        weights = {t.name for t in subgraph.tensors if t.data is not None and not t.is_variable}
        self._fixed = independent_of_data(nodes, weights, ("SHAPE", "RANK"))
        self.quantised = {tensor.name for tensor in subgraph.tensors if tensor.quantisation}

    def imported(self, piece: Piece[Excerpt]) -> Module:
        whole, excerpt = self._subgraph, piece.model
        inputs, outputs = (
            {whole.tensors[index].name: whole.tensors[index] for index in indices}
            for indices in (excerpt.inputs, excerpt.outputs)
        )
        subgraph = replace(
            whole,
            inputs=list(inputs.values()),
            outputs=list(outputs.values()),
            operators=[whole.operators[place] for place in excerpt.operators],
        )
        # The shapes that the file gives to inner tensors may be stale.
        shapes = {t: piece.feeds[name].shape for name, t in inputs.items() if t not in whole.inputs}
        return import_entry(self._contents, Signature("", subgraph, inputs, outputs), {}, shapes)

    def _may_be_fed(self, tensor: str) -> bool:
        """Lowerings need some operands as constants, such as axes and dequantised filters."""
        return tensor not in self._fixed

    def _cut(
        self, nodes: Sequence[Wiring], outputs: Sequence[str], known: Tensors
    ) -> tuple[Excerpt, Tensors]:
        values = {name: known[name] for name in known if name in self._writers} | self._feeds
        feeds = {name: values[name] for name in operands(nodes, outputs) if name in values}
        excerpt = Excerpt(
            self._contents.subgraphs.index(self._subgraph),
            [self._places[id(node)] for node in nodes],
            [self._indices[name] for name in feeds],
            [self._indices[name] for name in outputs],
        )
        return excerpt, feeds


def _wiring(structure: Structure, operators: Sequence[Operator]) -> Iterator[Wiring]:
    """Each version of a variable counts as a tensor, so that a piece has the writes before it.

    Handles may be passed around, so all the resources count as one variable.
    """
    has_resources = any(t.element == "resource" for s in structure.reached for t in s.tensors)
    versions: dict[Tensor | None, str] = {}
    for number, operator in enumerate(operators):
        inputs = list(filter(None, operator.inputs))
        used: list[Tensor | None] = [tensor for tensor in inputs if tensor.is_variable]
        if operator.type in _ON_RESOURCES or (has_resources and operator.subgraphs):
            used.append(None)
        reads = [tensor.name for tensor in inputs] + [versions[v] for v in used if v in versions]
        writes = [tensor.name for tensor in operator.outputs]
        if used and structure.writes_state(operator):
            writes.append(f"#state after {number}")
            versions |= dict.fromkeys(used, writes[-1])
        yield Wiring(operator.source, tuple(reads), tuple(writes))
