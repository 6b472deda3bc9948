"""Turns a graph into an ONNX model, and says which nodes can be in one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from plait.backends.delegates.export.writer import (
    OPSET,
    Guard,
    NoForm,
    OnnxTensor,
    Operator,
    Region,
    Writer,
)
from plait.ir import Array, Dim, Graph, Node, Op, Shape, Sizes, TensorType, Value, describe
from plait.ops.control import Nested
from plait.support.errors import UnsupportedError

_IR_VERSION = 10
# Shape inference reads only the constants that are in the model itself.
_INLINE_BYTES = 1024


@dataclass(frozen=True)
class Exported:
    """The model takes `inputs` and then `sizes`. It gives `outputs`, and then any `faults`."""

    model: onnx.ModelProto
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # More inputs, each an int64[1] that holds a dimension which no input's shape shows.
    sizes: Mapping[str, Dim]
    # The initialisers that are marked as external. They are the graph's own arrays, if row-major.
    weights: Mapping[str, Array]
    guards: tuple[Guard, ...]
    # One more output, if there are guards: int64[guards, 2]. It tells by how much the greatest and
    # the least index of each missed the axis. Unless it is all zero, the results are meaningless.
    faults: str | None
    loops: bool  # Whether it has a loop, so that only data may decide how long it runs.


def export(graph: Graph, sizes: Sizes | None = None) -> Exported:
    """A model for all sizes that pass the graph's checks, or else for just `sizes`."""
    graph = _specialised(graph, sizes) if sizes else graph
    w = Writer(graph)
    try:
        w.write(graph.nodes)
    except NoForm as reason:
        raise UnsupportedError(f"cannot export {describe(w.node.sources)}: {reason}") from None

    results = w.named(graph.outputs, graph.outputs)
    outputs, faults = tuple(tensor.name for tensor in results), None
    if w.guards:
        shape = len(w.guards), 2
        faults = w.reshape(w.op("Concat", *(excess for _, excess in w.guards), axis=0), shape)
        results[faults] = shape
    read: set[OnnxTensor | None] = set(results)
    nodes = _live(w.operators, read)
    given = {tensor: size for size, tensor in w.given.items() if tensor in read}
    constants = {tensor.name: array for tensor, array in w.constants.items() if tensor in read}
    parameters = {x: value.shape for x, value in zip(w.inputs, graph.inputs, strict=True)}
    proto = _graph(Region(parameters | dict.fromkeys(given, (1,)), nodes, results))
    proto.initializer.extend(_initialiser(*pair) for pair in constants.items())
    opsets = [helper.make_opsetid("", OPSET)]
    return Exported(
        helper.make_model(proto, ir_version=_IR_VERSION, opset_imports=opsets),
        tuple(tensor.name for tensor in w.inputs),
        outputs,
        {tensor.name: size for tensor, size in given.items()},
        {name: np.ascontiguousarray(x) for name, x in constants.items() if _is_external(x)},
        tuple(guard for guard, _ in w.guards),
        faults and faults.name,
        any(operator.op_type == "Loop" for operator in _flattened(nodes)),
    )


def operators(node: Node) -> list[Operator] | str:
    """All that `node` is written as when it stands alone, or why it has no exact form."""
    inputs = tuple(x if x.data is not None else Value(x.type) for x in node.inputs)
    alone = Node(node.op, inputs, (value.type for value in node.outputs), node.sources)
    w = Writer(Graph(tuple(x for x in inputs if x.data is None), alone.outputs))
    try:
        w.write([alone])
    except NoForm as reason:
        return str(reason)
    return list(_flattened(w.operators))


def refusal(node: Node) -> str | None:
    """Why `node` has no exact form in ONNX, if it has none."""
    verdict = operators(node)
    return verdict if isinstance(verdict, str) else None


def _specialised(graph: Graph, sizes: Sizes) -> Graph:
    def fixed(value: Value) -> TensorType:
        return value.type.with_shape(sizes.shape(value.shape))

    copies = {value: Value(fixed(value)) for value in graph.inputs}
    for node in graph.nodes:
        inputs = tuple(copies.get(value, value) for value in node.inputs)
        if isinstance(node.op, Nested):
            op: Op = replace(node.op, graphs=tuple(_specialised(g, sizes) for g in node.op.graphs))
        else:
            op = node.op.specialise(sizes)
        copy = Node(op, inputs, map(fixed, node.outputs), node.sources)
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    outputs = tuple(copies.get(value, value) for value in graph.outputs)
    return replace(graph, inputs=tuple(map(copies.__getitem__, graph.inputs)), outputs=outputs)


def _flattened(written: Iterable[Operator]) -> Iterator[Operator]:
    for operator in written:
        yield operator
        for region in operator.regions:
            yield from _flattened(region.operators)


def _live(written: Sequence[Operator], read: set[OnnxTensor | None]) -> list[Operator]:
    """The operators that the tensors in `read` depend on. It adds all that those read."""
    kept = []
    for operator in reversed(written):
        if not read.isdisjoint(operator.outputs):
            kept.append(operator)
            read.update(operator.inputs)
            for region in operator.regions:
                read.update(region.outputs)
                region.operators[:] = _live(region.operators, read)
    return kept[::-1]


def _graph(region: Region) -> onnx.GraphProto:
    inputs = [_declared(*pair) for pair in region.inputs.items()]
    outputs = [_declared(*pair) for pair in region.outputs.items()]
    return helper.make_graph(list(map(_node, region.operators)), "plait", inputs, outputs)


def _node(operator: Operator) -> onnx.NodeProto:
    def attribute(value: Any) -> Any:
        if isinstance(value, Region):
            return _graph(value)
        return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

    inputs = [tensor.name if tensor else "" for tensor in operator.inputs]
    outputs = [tensor.name for tensor in operator.outputs]
    attributes = {name: attribute(value) for name, value in operator.attributes.items()}
    return helper.make_node(operator.op_type, inputs, outputs, f"n{outputs[0]}", **attributes)


def _declared(tensor: OnnxTensor, shape: Shape) -> onnx.ValueInfoProto:
    sizes = [size if isinstance(size, int) else size.text for size in shape]
    code = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(tensor.name, code, sizes)


def _is_external(array: Array) -> bool:
    return array.nbytes > _INLINE_BYTES


def _initialiser(name: str, array: Array) -> onnx.TensorProto:
    if not _is_external(array):
        return numpy_helper.from_array(array, name)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, data_type=code, dims=array.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=name)
    return tensor
