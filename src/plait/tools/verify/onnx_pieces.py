"""Pieces of an ONNX model, which are ONNX models too."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from plait.frontends.onnx.importer import import_proto
from plait.ir import Module
from plait.ir.source import Wiring
from plait.tools.verify.pieces import Cutter, Piece, Tensors, independent_of_data, operands


class OnnxCutter(Cutter[onnx.ModelProto]):
    def __init__(
        self, model: onnx.ModelProto, folder: Path | None, wiring: Sequence[Wiring], feeds: Tensors
    ) -> None:
        graph = model.graph
        self._model, self.folder, self._feeds = model, folder, feeds
        self._protos = {name: node for node in graph.node for name in node.output if name}
        outputs = {info.name: info.name for info in graph.output}
        super().__init__(_in_file_order(wiring, list(self._protos)), outputs)
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        weights = {*self._weights, *self._sparse}
        self._fixed = independent_of_data(self.nodes, weights, ("Shape", "Size"))

    def imported(self, piece: Piece[onnx.ModelProto]) -> Module:
        return import_proto(piece.model, self.folder)

    def _cut(
        self, nodes: Sequence[Wiring], outputs: Sequence[str], known: Tensors
    ) -> tuple[onnx.ModelProto, Tensors]:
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
        for name in operands(nodes, outputs):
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
        return model, feeds


def _in_file_order(wiring: Sequence[Wiring], tensors: Sequence[str]) -> Sequence[Wiring]:
    """The file's order says which node is first, unless the nodes cannot run in it."""
    places = {name: place for place, name in enumerate(tensors)}
    runs = all(places.get(name, -1) < places[n.writes[0]] for n in wiring for name in n.reads)
    return sorted(wiring, key=lambda node: places[node.writes[0]]) if runs else wiring
