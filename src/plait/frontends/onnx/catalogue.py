"""Finds what an operator means.

In this order: a lowering, a function body, `onnx.reference`, or the real ONNX Runtime.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from plait.frontends.onnx import files, nchwc_blocks, opaque, ort_fallback
from plait.frontends.onnx.operators import find_lowering
from plait.frontends.onnx.operators.registry import Lowering
from plait.frontends.onnx.structure import domain_of, source_of, subgraphs
from plait.ir import BOX, Source, Value
from plait.support.errors import ModelError, UnsupportedError
from plait.support.text_tables import printable

OLDEST_OPSET = 7
# ONNX Runtime ran these in the standard domain, before the opset that defined them.
_ADOPTED = {"LayerNormalization": 17, "ThresholdedRelu": 10}
# This one had other attributes until then.
_EXPERIMENT = "MeanVarianceNormalization"
# The one operator whose form from before opset 7 ONNX Runtime still runs.
_OLD_FORM = "Reshape"
_PLAIN_TENSOR = onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [], [0])
_PLAIN_GRAPH = onnx.helper.make_graph([], "plain", [], [])
_get_schema = lru_cache(1024)(onnx.defs.get_schema)  # Each call copies one.

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto
Opsets: TypeAlias = Mapping[str, int]


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {
        domain_of(each.domain): each.version for each in sorted(imports, key=lambda i: i.version)
    }


def full_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else node.op_type


class Catalogue:
    def __init__(
        self, model: onnx.ModelProto, folder: Path | None, pins: Mapping[str, str]
    ) -> None:
        self.folder, self._pins = folder, pins
        self._functions = {(f.domain, f.name, f.overload): deepcopy(f) for f in model.functions}
        self._nchwc_block, self.warnings = nchwc_blocks.block_of(model.graph)
        self.overrides: dict[str, Lowering] = {}

    def source(self, node: onnx.NodeProto) -> Source:
        source = source_of(node)
        return source._replace(pin=source.choice_among(self._pins) or "")

    def local_function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def bodies_used(self, body: Body) -> Iterator[Body]:
        """The subgraphs and the functions of its nodes."""
        for node in body.node:
            yield from subgraphs(node)
            if function := self.local_function(node):
                yield function

    def lowering(self, node: onnx.NodeProto, opsets: Opsets) -> Lowering | None:
        if self.local_function(node):
            return None
        name, opset = full_name(node), opsets.get(domain_of(node.domain), 1)
        found = self.overrides.get(name) or find_lowering(name, opset)
        if found and node.domain == nchwc_blocks.DOMAIN:
            function = partial(found.function, block=self._nchwc_block)
            return replace(found, function=function, parameters=found.parameters - {"block"})
        return found

    def refuse_unknown(self, nodes: Iterable[onnx.NodeProto], opsets: Opsets) -> None:
        """List all the operators that nothing implements, at once."""
        if unknown := sorted(set(self._unknown(nodes, opsets, (), set()))):
            listing = printable(", ".join(unknown))
            raise UnsupportedError(f"unsupported operators: {listing}{ort_fallback.advice()}")

    def _unknown(
        self,
        nodes: Iterable[onnx.NodeProto],
        opsets: Opsets,
        callers: tuple[int, ...],
        seen: set[int],
    ) -> Iterator[str]:
        for node in nodes:
            for graph in subgraphs(node):
                yield from self._unknown(graph.node, opsets, callers, seen)
            if function := self.local_function(node):
                if id(function) in callers:
                    raise ModelError(f"the function {printable(full_name(node))} calls itself")
                if id(function) not in seen:
                    seen.add(id(function))
                    inner = {**opsets, **opsets_of(function.opset_import)}
                    yield from self._unknown(function.node, inner, (*callers, id(function)), seen)
            elif not self._is_known(node, opsets):
                yield full_name(node)

    def _is_known(self, node: onnx.NodeProto, opsets: Opsets) -> bool:
        version, newest = opsets.get("", 0), onnx.defs.onnx_opset_version()
        schema = _schema(node, opsets)
        # An older file is fine as long as its operators have not changed since.
        outdated = version < OLDEST_OPSET and node.op_type != _OLD_FORM
        outdated = outdated and _since(node, version) != _since(node, OLDEST_OPSET)
        if not domain_of(node.domain) and (outdated or not 0 < version <= newest):
            raise UnsupportedError(
                f"the model uses {printable(node.op_type)} of opset {version}; "
                f"Plait reads {OLDEST_OPSET} to {newest}"
                + ", the newest that the installed onnx package knows"
                * (version > newest)
            )
        if self.lowering(node, opsets) or (schema and _has_body(schema)):
            return True
        if schema and opaque.is_implemented(files.embedded(node, self.folder), opsets):
            return True
        return ort_fallback.has_kernel(node)

    def body(
        self, node: onnx.NodeProto, opsets: Opsets, inputs: Sequence[Value | None]
    ) -> tuple[onnx.FunctionProto, list[onnx.AttributeProto]] | None:
        """The function that defines a node, and the defaults of its attributes."""
        if function := self.local_function(node):
            return function, list(function.attribute_proto)
        schema = _schema(node, opsets)
        if schema is None or not _has_body(schema):
            return None
        fixed = schema.function_opset_versions
        dependent = schema.context_dependent_function_opset_versions
        versions = sorted(fixed + dependent)
        version = max((v for v in versions if v <= opsets[schema.domain]), default=versions[0])
        if version in fixed:
            content = schema.get_function_with_opset_version(version)
        else:
            types = [_type_proto(value).SerializeToString() for value in inputs]
            try:
                content = schema.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), types
                )
            except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
                raise ModelError(str(error).splitlines()[0]) from None
        function = onnx.FunctionProto.FromString(content)
        defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
        return (function, defaults) if function.node else None


def check_against_schema(node: onnx.NodeProto, opsets: Opsets) -> None:
    """Check the number of inputs and outputs, and the names and types of the attributes."""
    if since := _ADOPTED.get(full_name(node)):
        opsets = {"": max(opsets.get("", 0), since)}
    schema, domain = _schema(node, opsets), domain_of(node.domain)
    for attribute in node.attribute:
        if attribute.ref_attr_name:
            raise ModelError(f"its attribute {attribute.name!r} is a reference, not a value")
    # Likewise, some operators in the standard domain are ONNX Runtime's own.
    foreign = domain or not onnx.defs.has(node.op_type) or node.op_type == _EXPERIMENT
    if schema.deprecated if schema else foreign:
        return
    plain = onnx.NodeProto()
    plain.CopyFrom(node)
    plain.domain = domain
    for attribute in plain.attribute:
        # The checker would look for external data in the working directory, and for outer values.
        if attribute.HasField("t"):
            attribute.t.CopyFrom(_PLAIN_TENSOR)
        if attribute.HasField("g"):
            attribute.g.CopyFrom(_PLAIN_GRAPH)
    try:
        onnx.checker.check_node(plain, _checker_context(*opsets.items()))
    except onnx.checker.ValidationError as error:
        raise ModelError(str(error).splitlines()[0]) from None


@lru_cache(maxsize=16)
def _checker_context(*opsets: tuple[str, int]) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(opsets)
    return context


def _schema(node: onnx.NodeProto, opsets: Opsets) -> Any:
    domain = domain_of(node.domain)
    version = min(opsets.get(domain, 0), 2**31 - 1)
    known = version > 0 and onnx.defs.has(node.op_type, version, domain)
    return _get_schema(node.op_type, version, domain) if known else None


def _since(node: onnx.NodeProto, opset: int) -> int | None:
    schema = _schema(node, {"": opset})
    return schema.since_version if schema else None


def _has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if value.type == BOX:
        return onnx.helper.make_sequence_type_proto(onnx.TypeProto())
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape
    )
