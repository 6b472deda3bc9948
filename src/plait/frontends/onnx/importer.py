"""Turns an ONNX model into a module: its interface here, and its nodes in `scope`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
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
from plait.ir.checks import ShapeError
from plait.ir.variant import DECLARED, Renamed, Variant, own_name, renamed_shape
from plait.ops import Builder
from plait.support.errors import ModelError, PlaitError
from plait.support.limits import require_memory

Source = str | os.PathLike[str] | bytes | onnx.ModelProto
_DEFAULTS_SINCE = 4  # The version of ONNX's IR.


def import_model(
    source: Source,
    outputs: Sequence[str] = (),
    pins: Mapping[str, str] = {},
    variant: Variant = DECLARED,
) -> Module:
    """`outputs` names tensors of the outermost graph, to give in place of the model's own."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return import_proto(read_without_weights(path), path.parent, outputs, pins, variant)
    return import_proto(*open_model(source), outputs, pins, variant)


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
    variant: Variant = DECLARED,
) -> Module:
    catalogue = checked_catalogue(model, folder, pins)
    fed_as = _renamed(fed_inputs(model.graph, variant.fed), variant.renamed)
    try:
        return _module(model, catalogue, fed_as, outputs)
    except ShapeError:
        # The operators may refute only that axes of one name are equal.
        if apart := _repeated_names(fed_as):
            with suppress(ShapeError):
                return _module(model, catalogue, _renamed(fed_as, apart), outputs)
        raise


def _module(
    model: onnx.ModelProto,
    catalogue: Catalogue,
    fed_as: dict[str, Declared],
    outputs: Sequence[str],
) -> Module:
    graph, opsets = model.graph, opsets_of(model.opset_import)
    declared = {info.name: declared_as(info, "output") for info in graph.output}
    declared = {name: declared.get(name, Declared()) for name in outputs or declared}
    if not (names := tuple(declared)):
        raise ModelError("the model has no outputs")
    inputs = {name: _input(name, each) for name, each in fed_as.items()}

    b = Builder()
    scope = OnnxScope(catalogue, opsets, b, inputs)
    pairs = zip(scope.import_graph(graph, names, fed_as), declared.values(), strict=True)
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
    module = Module(b.graph(inputs.values(), results), names, declared | fed_as, sources, wiring)
    defaults = _defaults(model, fed_as)
    return replace(module, defaults=defaults, has_loose_names=True, warnings=catalogue.warnings)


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


def fed_inputs(graph: onnx.GraphProto, replaced: Collection[str] = ()) -> dict[str, Declared]:
    """Those without a default, and those whose default is `replaced`."""
    weights = {t.name for t in graph.initializer}
    weights |= {t.values.name for t in graph.sparse_initializer}
    fed = [info for info in graph.input if info.name not in weights or info.name in replaced]
    declared = {info.name: declared_as(info, "input", needs_type=True) for info in fed}
    if len(declared) != len(fed):
        raise ModelError(f"two inputs share a name: {[info.name for info in fed]}")
    return declared


def _defaults(model: onnx.ModelProto, fed: Collection[str]) -> dict[str, Declared]:
    defaults = {}
    # Before that version, every weight had to be listed among the inputs.
    for info in model.graph.input if model.ir_version >= _DEFAULTS_SINCE else ():
        if info.name not in fed:
            with suppress(PlaitError):  # Its declaration matters only to a call that feeds it.
                defaults[info.name] = Declared()
                defaults[info.name] = declared_as(info, "input")
    return defaults


def _renamed(inputs: Mapping[str, Declared], renamed: Renamed) -> dict[str, Declared]:
    return {n: replace(x, shape=renamed_shape(n, x.shape, renamed)) for n, x in inputs.items()}


def _repeated_names(inputs: Mapping[str, Declared]) -> Renamed:
    """A name of its own for each axis whose name an earlier one has."""
    seen, renamed = set(), []
    for name, declared in inputs.items():
        for axis, size in enumerate(declared.shape or ()):
            if isinstance(size, str) and size in seen:
                renamed.append((name, axis, own_name(size, name, axis)))
            seen.add(size)
    return tuple(renamed)


def _input(name: str, declared: Declared) -> Value:
    is_tensor = declared.kind == "tensor" and not declared.optional
    if not is_tensor or declared.shape is None or declared.dtype is None:
        return Value(BOX, name=name)
    shape = tuple(size if isinstance(size, int) else dims.symbol(size) for size in declared.shape)
    return Value(TensorType(declared.dtype, shape), name=name)
