"""Turns an ONNX model into the IR, one node at a time."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx

from plait.errors import ModelError, PlaitError, UnsupportedError
from plait.formats.onnx import files
from plait.formats.onnx.operators import find_lowering
from plait.formats.onnx.structure import check_names, ordered_nodes, source_of
from plait.ir import Dim, Module, TensorType, Value, describe, dims
from plait.ops import Builder

OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")
_PLAIN_TENSOR = onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [], [0])


def import_model(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Module:
    if isinstance(source, str | os.PathLike):
        # Not resolved: external data lies beside the link, not beside its target.
        path = Path(source)
        return _Importer(files.read_model(path), path.parent).run()
    if isinstance(source, bytes):
        return _Importer(files.parse_model(source, "the content given"), None).run()
    if isinstance(source, onnx.ModelProto):
        return _Importer(source, None).run()
    raise ModelError(f"expected a path, bytes or an ONNX ModelProto, found {type(source).__name__}")


class _Importer:
    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        self.graph = model.graph
        self.folder = folder
        self.builder = Builder()
        self.values: dict[str, Value] = {}
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        versions = (o.version for o in model.opset_import if o.domain in _STANDARD_DOMAINS)
        self.opset = max(versions, default=0)

    def run(self) -> Module:
        check_names(self.graph)
        self._refuse_unknown_operators()
        # Old files list their weights among the inputs too.
        inputs = [_input(info) for info in self.graph.input if info.name not in self.initializers]
        self.values.update((value.name, value) for value in inputs)
        if len(self.values) != len(inputs):
            raise ModelError(f"two inputs share a name: {[value.name for value in inputs]}")
        live, dead = ordered_nodes(self.graph)
        for node in live:
            self._import_node(node)
        declared = {info.name: info for info in self.graph.output}
        if not declared:
            raise ModelError("the model has no outputs")
        outputs = [self._output(info) for info in declared.values()]
        module = Module(self.builder.graph(inputs, outputs), tuple(declared))
        self._check_dead(dead)
        return module

    def _check_dead(self, nodes: list[onnx.NodeProto]) -> None:
        """A node that no output depends on must be well-formed, but need not be supported."""
        self.builder = Builder()
        for node in nodes:
            if all(name in self.values or name in self.initializers for name in node.input if name):
                with suppress(UnsupportedError):
                    self._import_node(node)

    def _refuse_unknown_operators(self) -> None:
        if self.graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        unknown = {
            node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
            for node in self.graph.node
            if node.domain not in _STANDARD_DOMAINS or not find_lowering(node.op_type)
        }
        if unknown:
            raise UnsupportedError(f"unsupported operators: {', '.join(sorted(unknown))}")
        newest = onnx.defs.onnx_opset_version()
        if self.graph.node and not OLDEST_OPSET <= self.opset <= newest:
            raise UnsupportedError(
                f"the model uses opset {self.opset}; Plait reads {OLDEST_OPSET} to {newest}"
            )

    def _value(self, name: str) -> Value:
        if name not in self.values:
            data = files.read_tensor(self.initializers[name], self.folder)
            self.values[name] = self.builder.constant(data)
        return self.values[name]

    def _import_node(self, node: onnx.NodeProto) -> None:
        self.builder.sources = (source_of(node),)
        label = describe(self.builder.sources)
        lowering = find_lowering(node.op_type, self.opset)
        try:
            self._check_against_schema(node)
            assert lowering
            inputs = [self._value(name) if name else None for name in node.input]
            attributes = {a.name: self._attribute(a) for a in node.attribute}
            results = lowering(self.builder, inputs, attributes, len(node.output))
            if any(node.output[len(results) :]):
                raise UnsupportedError(f"outputs past the first {len(results)} are not supported")
        except onnx.checker.ValidationError as error:
            raise ModelError(f"{label}: {str(error).splitlines()[0]}") from None
        except PlaitError as error:
            if str(error).startswith(label):
                raise
            raise type(error)(f"{label}: {error}") from None
        self.values.update(zip(node.output, results, strict=False))

    def _check_against_schema(self, node: onnx.NodeProto) -> None:
        """Check the number of inputs and outputs, and the names and types of the attributes."""
        plain = onnx.NodeProto()
        plain.CopyFrom(node)
        plain.domain = ""
        for attribute in plain.attribute:
            if attribute.ref_attr_name:
                raise ModelError(f"its attribute {attribute.name!r} is a reference, not a value")
            # The checker would look for a tensor's external data in the working directory.
            if attribute.HasField("t"):
                attribute.t.CopyFrom(_PLAIN_TENSOR)
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self.opset}
        onnx.checker.check_node(plain, context)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return files.read_tensor(value, self.folder)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _output(self, info: onnx.ValueInfoProto) -> Value:
        """Only the element type is held to: real files declare stale shapes."""
        value, declared = self._value(info.name), info.type.tensor_type.elem_type
        if declared and (expected := files.element_type(declared)) != value.dtype:
            origin = describe(value.node.sources) if value.node else "the graph"
            raise ModelError(
                f"output {info.name!r} is declared as {expected}, but {origin} gives {value.dtype}"
            )
        return value


def _input(info: onnx.ValueInfoProto) -> Value:
    tensor = info.type.tensor_type
    if not info.type.HasField("tensor_type") or not tensor.HasField("shape"):
        raise UnsupportedError(f"input {info.name!r} is not a tensor of known rank")
    try:
        dtype = files.element_type(tensor.elem_type)
    except PlaitError as error:
        raise type(error)(f"input {info.name!r}: {error}") from None

    def size(axis: int, declared: onnx.TensorShapeProto.Dimension) -> Dim:
        if declared.HasField("dim_value") and declared.dim_value >= 0:
            return int(declared.dim_value)
        anonymous = declared.dim_param in ("", "?", "-1", "None")
        return dims.symbol(f"{info.name}[{axis}]" if anonymous else declared.dim_param)

    shape = tuple(size(axis, declared) for axis, declared in enumerate(tensor.shape.dim))
    return Value(TensorType(dtype, shape), name=info.name)
