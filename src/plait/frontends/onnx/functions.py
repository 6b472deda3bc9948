"""Binds a function's body to the attributes of one call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from plait.frontends.onnx.structure import names_defined, subgraphs


def bound_nodes(
    function: onnx.FunctionProto, attributes: Iterable[onnx.AttributeProto], absent: set[str]
) -> list[onnx.NodeProto]:
    """Copies of the nodes, without references to attributes or to the inputs that are `absent`."""
    body = onnx.GraphProto(node=function.node)
    _bind(body, {attribute.name: attribute for attribute in attributes}, absent)
    return list(body.node)


def _bind(
    graph: onnx.GraphProto, given: Mapping[str, onnx.AttributeProto], absent: set[str]
) -> None:
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for inner in subgraphs(node):
            _bind(inner, given, absent - names_defined(inner))
        for position, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                del node.attribute[position]
