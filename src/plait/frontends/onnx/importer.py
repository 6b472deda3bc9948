"""Turns an ONNX model into a module: its interface here, and its nodes in `scope`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from plait.frontends.common.size_limits import check_extent, total_over_uses
from plait.frontends.onnx import files, ml_doubles
from plait.frontends.onnx.catalogue import Catalogue, opsets_of
from plait.frontends.onnx.declarations import declared_as
from plait.frontends.onnx.large_weights import read_without_weights
from plait.frontends.onnx.scope import OnnxScope
from plait.frontends.onnx.structure import all_sources, check_names, wiring_of
from plait.ir import BOX, Declared, Module, TensorType, Value, describe, dims
from plait.ops import Builder
from plait.support.errors import ModelError
from plait.support.limits import require_memory

Source = str | os.PathLike[str] | bytes | onnx.ModelProto


def import_model(
    source: Source, outputs: Sequence[str] = (), pins: Mapping[str, str] = {}
) -> Module:
    """`outputs` names tensors of the outermost graph, to give in place of the model's own."""
    if isinstance(source, str | os.PathLike):
        return import_proto(read_without_weights(Path(source)), Path(source).parent, outputs, pins)
    return import_proto(*open_model(source), outputs, pins)


def open_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder of its external data."""
    if isinstance(source, str | os.PathLike):
        # Not resolved: external data lies beside the link, not beside its target.
        return files.read_model(Path(source)), Path(source).parent
    if isinstance(source, bytes):
        return files.parse_model(source, "the content given"), None
    if isinstance(source, onnx.ModelProto):
        return source, None
    raise ModelError(f"expected a path, bytes or an ONNX ModelProto, found {type(source).__name__}")


def import_proto(
    model: onnx.ModelProto,
    folder: Path | None,
    outputs: Sequence[str] = (),
    pins: Mapping[str, str] = {},
) -> Module:
    graph, opsets = model.graph, opsets_of(model.opset_import)
    catalogue = checked_catalogue(model, folder, pins)
    declared = {info.name: declared_as(info, "output") for info in graph.output}
    declared = {name: declared.get(name, Declared()) for name in outputs or declared}
    if not (names := tuple(declared)):
        raise ModelError("the model has no outputs")
    fed_as = fed_inputs(graph)
    inputs = {name: _input(name, each) for name, each in fed_as.items()}

    b = Builder()
    scope = OnnxScope(catalogue, opsets, b, inputs)
    pairs = zip(scope.import_graph(graph, names), declared.values(), strict=True)
    results = [ml_doubles.as_wanted(b, opsets, y, each.dtype) for y, each in pairs]
    for name, value in zip(names, results, strict=True):
        # Only the element type is held to: real files declare stale shapes.
        expected = declared[name].dtype
        if value.type != BOX and expected is not None and expected != value.dtype:
            origin = describe(value.node.sources) if value.node else "the graph"
            raise ModelError(
                f"output {name!r} is declared as {expected}, but {origin} gives {value.dtype}"
            )
    sources, wiring = tuple(all_sources(graph)), tuple(map(wiring_of, scope.live))
    return Module(b.graph(inputs.values(), results), names, declared | fed_as, sources, wiring)


def checked_catalogue(
    model: onnx.ModelProto, folder: Path | None, pins: Mapping[str, str]
) -> Catalogue:
    graph, catalogue = model.graph, Catalogue(model, folder, pins)
    check_extent(graph, lambda body: len(body.node), catalogue.bodies_used)
    unstored = total_over_uses(graph, files.unstored_bytes, catalogue.bodies_used)
    require_memory(unstored, "the model's sparse tensors and external data")
    check_names(graph)
    catalogue.refuse_unknown(graph.node, opsets_of(model.opset_import))
    return catalogue


def fed_inputs(graph: onnx.GraphProto) -> dict[str, Declared]:
    # Old files list their weights among the inputs too.
    weights = {t.name for t in graph.initializer}
    weights |= {t.values.name for t in graph.sparse_initializer}
    fed = [info for info in graph.input if info.name not in weights]
    declared = {info.name: declared_as(info, "input", needs_type=True) for info in fed}
    if len(declared) != len(fed):
        raise ModelError(f"two inputs share a name: {[info.name for info in fed]}")
    return declared


def _input(name: str, declared: Declared) -> Value:
    is_tensor = declared.kind == "tensor" and not declared.optional
    if not is_tensor or declared.shape is None or declared.dtype is None:
        return Value(BOX, name=name)
    shape = tuple(size if isinstance(size, int) else dims.symbol(size) for size in declared.shape)
    return Value(TensorType(declared.dtype, shape), name=name)
