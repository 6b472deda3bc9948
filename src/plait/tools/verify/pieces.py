"""Cuts runs of nodes out of an ONNX model, as models of their own that any engine can run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx
from onnx import helper, numpy_helper

from plait.ir import Array
from plait.ir.source import Wiring

Tensors: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Piece:
    model: onnx.ModelProto
    feeds: Tensors
    nodes: Sequence[Wiring]

    def leading_to(self, tensor: str) -> list[Wiring]:
        """The nodes that a tensor depends on, which end with the one that writes it."""
        needed, found = {tensor}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.writes):
                found.append(node)
                needed.update(node.reads)
        return found[::-1]


class Cutter:
    def __init__(self, model: onnx.ModelProto, wiring: Sequence[Wiring], feeds: Tensors) -> None:
        graph = model.graph
        self._model, self._feeds = model, feeds
        self._protos = {name: node for node in graph.node for name in node.output if name}
        self.nodes = _in_file_order(wiring, list(self._protos))
        self._writers = {name: i for i, node in enumerate(self.nodes) for name in node.writes}
        self._last_reads = {name: i for i, node in enumerate(self.nodes) for name in node.reads}
        self._last_reads |= {info.name: len(self.nodes) for info in graph.output}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        # What the weights and the inputs' shapes alone decide.
        self._fixed = {*self._weights, *self._sparse}
        for node in self.nodes:
            if node.source.op_type in ("Shape", "Size") or self._fixed.issuperset(node.reads):
                self._fixed.update(node.writes)

    def exposed(self) -> Piece:
        """The whole model, with every tensor that a node writes as an output."""
        names = dict.fromkeys([*self._writers, *(info.name for info in self._model.graph.output)])
        return self._piece(self.nodes, names, {})

    def single(self, index: int, known: Tensors) -> Piece:
        """One node, which reads the `known` tensors."""
        node = self.nodes[index]
        return self._piece(self._completed(index, index + 1, known), node.writes, known)

    def span(self, start: int, stop: int, known: Tensors) -> Piece:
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
            missing = (name for name in self.nodes[pending.pop()].reads if name not in known)
            earlier = {self._writers[name] for name in missing if name in self._writers} - chosen
            chosen |= earlier
            pending += earlier
        return [self.nodes[index] for index in sorted(chosen)]

    def _piece(self, nodes: Sequence[Wiring], outputs: Iterable[str], known: Tensors) -> Piece:
        whole = self._model
        model = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4),  # Before that, weights had to be inputs too.
            opset_import=whole.opset_import,
            functions=whole.functions,
        )
        graph, feeds = model.graph, {}
        graph.name = "piece"
        graph.node.extend(self._protos[node.writes[0]] for node in nodes)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        declared = {info.name: info for info in whole.graph.input}
        written = {name for node in nodes for name in node.writes}
        read = [*(name for node in nodes for name in node.reads), *(o.name for o in graph.output)]
        for name in dict.fromkeys(name for name in read if name not in written):
            if name in self._weights:
                graph.initializer.add().CopyFrom(self._weights[name])
            elif name in self._sparse:
                graph.sparse_initializer.append(self._sparse[name])
            elif name in declared:
                graph.input.append(declared[name])
                if name in self._feeds:
                    feeds[name] = self._feeds[name]
            elif name in self._fixed:
                # As an input, a shape would split a plan that the whole model keeps in one part.
                graph.initializer.append(numpy_helper.from_array(known[name], name))
            else:
                feeds[name] = array = known[name]
                code = helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(helper.make_tensor_value_info(name, code, array.shape))
        return Piece(model, feeds, nodes)


def _in_file_order(wiring: Sequence[Wiring], tensors: Sequence[str]) -> Sequence[Wiring]:
    """The file's order says which node is first, unless the nodes cannot run in it."""
    places = {name: place for place, name in enumerate(tensors)}
    runs = all(places.get(name, -1) < places[n.writes[0]] for n in wiring for name in n.reads)
    return sorted(wiring, key=lambda node: places[node.writes[0]]) if runs else wiring
