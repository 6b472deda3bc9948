"""Imports the nodes of one graph, subgraph or function body.

A node may need to know more than its inputs' types tell: the value of an axis, or the rank of what
a box holds. That node and all that depends on it are set aside, and become one `Deferred` op,
which imports them when a call has shown what they need.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from plait.frontends.common.lowering import lowering_node
from plait.frontends.onnx import files, float16, ml_doubles, opaque, ort_fallback
from plait.frontends.onnx.catalogue import (
    Catalogue,
    Opsets,
    check_against_schema,
    full_name,
    opsets_of,
)
from plait.frontends.onnx.declarations import declared_as
from plait.frontends.onnx.functions import bound_nodes
from plait.frontends.onnx.operators.maps import typed_map
from plait.frontends.onnx.operators.registry import NoLowering, NotYetKnown, Subgraph
from plait.frontends.onnx.structure import names_read, ordered_nodes, subgraphs
from plait.ir import BOX, F32, Array, DType, Graph, Sources, TensorType, Value, dims
from plait.ops import Builder, Extents
from plait.ops.host import Deferred, Knowledge
from plait.support.errors import ModelError, UnsupportedError

# These look at the type in which a tensor is stored.
_CASTS = ("Cast", "CastLike", "BitCast")


class OnnxScope:
    def __init__(
        self,
        catalogue: Catalogue,
        opsets: Opsets,
        b: Builder,
        values: Mapping[str, Value],
        caller: Sources = (),
    ) -> None:
        self.catalogue = catalogue
        self.opsets = opsets
        self.b = b
        self.values: ChainMap[str, Value] = ChainMap({}, values)  # type: ignore[arg-type]
        self.caller = caller  # In a function's body, the node that the user knows it by.
        self.live: Sequence[onnx.NodeProto] = ()  # The nodes that were imported, in order.
        self.not_tensors: set[Value] = set()  # Boxes that a call has shown to hold something else.
        self._types: dict[Hashable, list[DType]] = {}
        self._widened: dict[str, Value] = {}  # The float16 tensors that a Cast to float32 has read.

    def import_graph(
        self, graph: onnx.GraphProto, outputs: Sequence[str], fed: Collection[str] = ()
    ) -> list[Value]:
        """The initializers that are `fed` give way to the scope's values."""
        folder = self.catalogue.folder
        weights = files.read_tensors(graph.initializer, folder)
        weights |= {t.values.name: files.read_sparse(t, folder) for t in graph.sparse_initializer}
        constants = {name: self.b.constant(x) for name, x in weights.items() if name not in fed}
        if halves := {n: x for n, x in constants.items() if x.rank == 2 and float16.is_half(x)}:
            for name in halves.keys() - float16.needing_constants(graph):
                self.values[name] = constants.pop(name)
        self._define(constants, constants.values())
        for info in graph.input:
            if info.type.HasField("map_type"):
                self.values[info.name] = typed_map(self.b, self.values[info.name], info)
        return self.import_nodes(
            graph.node, outputs, own={*weights, *(info.name for info in graph.input)}
        )

    def import_nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], own: set[str]
    ) -> list[Value]:
        live, dead = ordered_nodes(nodes, outputs, own, self.values)
        self.live = live
        later: list[onnx.NodeProto] = []
        pending: set[str] = set()
        needs: dict[Value, Knowledge] = {}
        for node in live:
            if pending.isdisjoint(names_read(node)):
                try:
                    self._import(node)
                    continue
                except NotYetKnown as unknown:
                    before = needs.get(unknown.value, "rank")
                    needs[unknown.value] = max(unknown.need, before, key=_DEPTH.index)
            later.append(node)
            pending.update(filter(None, node.output))
        self._check_dead(dead)
        if later:
            awaited = list(dict.fromkeys(name for name in outputs if name in pending))
            self._defer(later, awaited, pending, needs)
        return [self.values[name] for name in outputs]

    def _check_dead(self, nodes: Sequence[onnx.NodeProto]) -> None:
        """A node that no output depends on must be well-formed, but need not be supported."""
        aside = self._aside()
        for node in nodes:
            if all(name in aside.values for name in names_read(node)):
                with suppress(UnsupportedError, NotYetKnown):
                    aside._import(node)

    def _import(self, node: onnx.NodeProto) -> None:
        with lowering_node(self.b, self.caller or (self.catalogue.source(node),)):
            if not self.catalogue.local_function(node):
                check_against_schema(node, self.opsets)
            with self.b.tally.inside_node():
                inputs = [self.values[name] if name else None for name in node.input]
                inputs = ml_doubles.operands(self.b, self.opsets, node.op_type, inputs)
                try:
                    results = self._lower_in_float32(node, inputs)
                except NoLowering as declined:
                    results = self._lower_on_onnxruntime(node, str(declined))
        self._define(node.output, results)

    def _lower_on_onnxruntime(self, node: onnx.NodeProto, reason: str) -> Sequence[Value]:
        # An override changes what a node means, which ONNX Runtime would not know.
        if full_name(node) in self.catalogue.overrides or not ort_fallback.has_kernel(node):
            raise UnsupportedError(reason) from None
        read = [self.values[name] for name in names_read(node)]
        self._are_real_or_strings(read, must_be_tensors=False)
        whole = files.embedded(node, self.catalogue.folder)
        return ort_fallback.lower(self.b, whole, self.opsets, self.values, reason)

    def _define(self, names: Iterable[str], values: Iterable[Value]) -> None:
        for name, value in zip(names, values, strict=False):
            if name:
                self.values[name] = float16.stored(self.b, value)

    def _lower_in_float32(
        self, node: onnx.NodeProto, inputs: list[Value | None]
    ) -> Sequence[Value]:
        b, catalogue = self.b, self.catalogue
        if catalogue.local_function(node):
            return self._lower(node, inputs)
        if node.op_type in _CASTS:
            return self._lower_cast(node, inputs)
        if node.op_type == "Gather" and inputs[0] and float16.is_stored_table(b, inputs[0]):
            return self._lower(node, inputs)  # Embeddings stay half their size.
        wide = [x and float16.unrounded(b, x) for x in inputs]
        if any(subgraphs(node)):
            border = float16.Border([x.dtype if x and x.type != BOX else None for x in inputs])
            return float16.pending_from_the_end(b, self._lower(node, wide, border), border.results)
        results = self._lower(node, wide)
        if wide == inputs:
            return results
        if any(y.type == BOX for y, name in zip(results, node.output, strict=False) if name):
            return self._lower(node, inputs)  # A box has no type, so it holds the model's own.
        dtypes = self._result_types(node, inputs, wide)
        return [float16.pending(b, *each) for each in zip(results, dtypes, strict=False)]

    def _lower_cast(self, node: onnx.NodeProto, inputs: list[Value | None]) -> Sequence[Value]:
        """A float16 that is cast to float32 and straight back is not rounded by that."""
        if node.op_type == "BitCast":
            return self._lower(node, inputs)
        x = self._widened.get(node.input[0], inputs[0])
        results = self._lower(node, [x, *inputs[1:]])
        if x and float16.is_half(x) and results[0].dtype == F32:
            self._widened[node.output[0]] = x
        return results

    def _result_types(
        self, node: onnx.NodeProto, inputs: list[Value | None], wide: list[Value | None]
    ) -> list[DType]:
        """The model's own element types, which a lowering on float16 itself tells."""
        attributes = (attribute.SerializeToString() for attribute in node.attribute)
        dtypes = (x and x.dtype for x in inputs)
        key = (full_name(node), *map(bool, node.output), *attributes, *dtypes)
        if key not in self._types:
            typed = [x and w and float16.stand_in(x, w) for x, w in zip(inputs, wide, strict=True)]
            with (aside := self._aside()).b.active():
                self._types[key] = [y.dtype for y in aside._lower(node, typed)]
        return self._types[key]

    def _aside(self) -> OnnxScope:
        """A scope with the same values, whose nodes join no graph."""
        aside = OnnxScope(self.catalogue, self.opsets, Builder(), self.values, self.caller)
        aside.b.tally, aside.b.sources = self.b.tally, self.b.sources
        return aside

    def _lower(
        self, node: onnx.NodeProto, inputs: list[Value | None], border: float16.Border | None = None
    ) -> Sequence[Value]:
        lowering = self.catalogue.lowering(node, self.opsets)
        # These pass their inputs on to nodes that will judge them.
        general = (
            lowering.takes_anything
            if lowering
            else self.catalogue.local_function(node) or any(subgraphs(node))
        )
        numeric = general or self._are_real_or_strings(inputs, must_be_tensors=bool(lowering))
        try:
            if not numeric:
                raise NoLowering("complex numbers have no lowering")
            if lowering:
                attributes = {a.name: self._attribute(a, border) for a in node.attribute}
                results = lowering(self.b, inputs, attributes, len(node.output))
                if not any(node.output[len(results) :]):
                    return results
                raise NoLowering(f"outputs past the first {len(results)} have no lowering")
            reason = "it has no lowering"
        except NoLowering as declined:
            reason = str(declined)
        if numeric and (body := self.catalogue.body(node, self.opsets, inputs)):
            return self._inline(node, inputs, *body)
        given = self.values.new_child({n: x for n, x in zip(node.input, inputs, strict=True) if x})
        whole = files.embedded(node, self.catalogue.folder)
        return opaque.lower(self.b, whole, self.opsets, given, reason)

    def _are_real_or_strings(self, inputs: Sequence[Value | None], must_be_tensors: bool) -> bool:
        for value in filter(None, inputs):
            if value.type == BOX and value not in self.not_tensors:
                raise NotYetKnown(value, "rank")
            if value.type == BOX and must_be_tensors:
                raise ModelError("expected a tensor, found a sequence, a map or nothing")
        return not any(value.dtype.kind == "c" for value in filter(None, inputs))

    def _inline(
        self,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        function: onnx.FunctionProto,
        defaults: Sequence[onnx.AttributeProto],
    ) -> list[Value]:
        if len(inputs) > len(function.input) or len(node.output) > len(function.output):
            raise ModelError("it has more inputs or outputs than its function")
        given = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        nodes = bound_nodes(
            function, [*defaults, *node.attribute], set(function.input) - set(given)
        )
        # A subgraph that arrives as an attribute still reads the caller's values.
        outer = {name: self.values[name] for name in names_read(node)}
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        scope = OnnxScope(self.catalogue, opsets, self.b, outer | given, self.b.sources)
        wanted = [inner for inner, name in zip(function.output, node.output, strict=False) if name]
        results = iter(scope.import_nodes(nodes, wanted, set(given)))
        return [next(results) if name else Value(BOX) for name in node.output]

    def _attribute(self, attribute: onnx.AttributeProto, border: float16.Border | None) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return files.read_tensor(value, self.catalogue.folder)
        if isinstance(value, onnx.SparseTensorProto):
            return files.read_sparse(value, self.catalogue.folder)
        if isinstance(value, onnx.GraphProto):
            assert border
            return self._subgraph(value, border)
        if attribute.type == attribute.STRINGS:
            return [item.decode(errors="replace") for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _subgraph(self, graph: onnx.GraphProto, border: float16.Border) -> Subgraph:
        weights = {tensor.name for tensor in graph.initializer}
        names = [info.name for info in graph.input if info.name not in weights]

        def trace(b: Builder, *arguments: Value) -> list[Value]:
            b.need.that(
                len(arguments) == len(names),
                f"its subgraph takes {len(names)} inputs, not {len(arguments)}",
            )
            typed = float16.pending_from_the_end(b, arguments, border.arguments)
            values = self.values.new_child(dict(zip(names, typed, strict=True)))
            sources = b.sources
            try:
                scope = OnnxScope(self.catalogue, self.opsets, b, values, self.caller)
                results = scope.import_graph(graph, [info.name for info in graph.output])
            finally:
                b.sources = sources
            border.learn(results)
            return [float16.unrounded(b, y) for y in results]

        inputs = [declared_as(info, "input") for info in graph.input if info.name in names]
        outputs = [declared_as(info, "output") for info in graph.output]
        border.results = [each.dtype for each in outputs]
        return Subgraph(trace, inputs, outputs, frozenset(node.op_type for node in graph.node))

    def _defer(
        self,
        nodes: list[onnx.NodeProto],
        outputs: list[str],
        pending: set[str],
        needs: Mapping[Value, Knowledge],
    ) -> None:
        self.b.sources = self.caller or (self.catalogue.source(nodes[0]),)
        names = (name for node in nodes for name in names_read(node) if name not in pending)
        typed = {name: self.values[name] for name in names}
        read = {name: float16.folded(self.b, value) for name, value in typed.items()}
        # Constants and dimensions need no passing: they mean the same in any graph.
        passed = [
            value
            for value in dict.fromkeys(read.values())
            if value in needs or (value.data is None and not isinstance(value.op, Extents))
        ]
        wants = tuple(needs.get(value, "rank" if value.type == BOX else None) for value in passed)
        positions = {value: position for position, value in enumerate(passed)}
        known = {
            name: (positions.get(value, value.op or value.data), typed[name].dtype)
            for name, value in read.items()
        }
        types = [value.type for value in passed]
        rest = _Remainder(
            self.catalogue, self.opsets, self.caller, deepcopy(nodes), outputs, known, types, wants
        )
        op = Deferred((BOX,) * len(outputs), needs=wants, build=rest.build)
        self.values.update(zip(outputs, self.b.host(op, *passed), strict=True))


_DEPTH: list[Knowledge] = ["rank", "ones", "shape", "value"]


@dataclass(frozen=True)
class _Remainder:
    """The nodes that were set aside. It holds no value, which would keep the outer graph alive."""

    catalogue: Catalogue
    opsets: Opsets
    caller: Sources
    nodes: Sequence[onnx.NodeProto]
    outputs: Sequence[str]
    # For each name: an input's position, an `Extents` or an array; and its type in the model.
    known: Mapping[str, tuple[Any, DType]]
    types: Sequence[TensorType]
    needs: Sequence[Knowledge | None]

    def build(self, inputs: Sequence[Any]) -> Graph:
        b = Builder()
        parameters = [
            Value(_learnt_type(*each)) for each in zip(self.types, self.needs, inputs, strict=True)
        ]

        def value_of(known: int | Extents | Array) -> Value:
            if isinstance(known, Extents):
                return b.extents(known.evaluate(), known.dtype)
            if not isinstance(known, int):
                return b.constant(known)
            if self.needs[known] == "value":
                return b.constant(inputs[known].copy())
            return parameters[known]

        values = {
            name: float16.pending(b, value_of(known), dtype)
            for name, (known, dtype) in self.known.items()
        }
        scope = OnnxScope(self.catalogue, self.opsets, b, values, self.caller)
        scope.not_tensors = {value for value in parameters if value.type == BOX}
        return b.graph(parameters, scope.import_nodes(self.nodes, self.outputs, set()))


def _learnt_type(before: TensorType, need: Knowledge | None, found: Any) -> TensorType:
    if need is None or not isinstance(found, np.ndarray):
        return before
    if need == "rank":
        return TensorType(found.dtype, tuple(dims.fresh() for _ in found.shape))
    if need == "ones":
        return TensorType(found.dtype, tuple(n if n < 2 else dims.fresh() + 2 for n in found.shape))
    return TensorType(found.dtype, found.shape)
