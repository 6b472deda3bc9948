"""Checks how an ONNX graph is wired, before any node is given a meaning."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from plait.ir.source import Source, Wiring
from plait.support.errors import ModelError


def domain_of(name: str) -> str:
    """The standard domain has two names."""
    return "" if name == "ai.onnx" else name


def source_of(node: onnx.NodeProto) -> Source:
    """Names of nodes are optional, but those of their outputs are not."""
    return Source(node.name or next(iter(node.output), ""), node.op_type)


def all_sources(graph: onnx.GraphProto) -> Iterator[Source]:
    for node in graph.node:
        yield source_of(node)
        for inner in subgraphs(node):
            yield from all_sources(inner)


def wiring_of(node: onnx.NodeProto) -> Wiring:
    return Wiring(source_of(node), tuple(names_read(node)), tuple(filter(None, node.output)))


def check_names(graph: onnx.GraphProto) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes, where it could have refused it."""
    names: list[object] = [tensor.name for tensor in graph.initializer]
    for info in (*graph.input, *graph.output):
        names += [info.name, *(size.dim_param for size in info.type.tensor_type.shape.dim)]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [attribute.name for attribute in node.attribute]
        for inner in subgraphs(node):
            check_names(inner)
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"the model is damaged: the name {name!r} is not text")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_defined(graph: onnx.GraphProto) -> set[str]:
    names = {each.name for each in (*graph.input, *graph.initializer)}
    names.update(tensor.values.name for tensor in graph.sparse_initializer)
    return names.union(*(node.output for node in graph.node))


def names_read(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer values that its subgraphs read."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = names_defined(graph)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += (
            name for name in (*read, *(info.name for info in graph.output)) if name not in own
        )
    return names


def ordered_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], own: set[str], given: Container[str]
) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """The nodes that the outputs depend on, and the rest. Each is after those that it reads.

    The names that are `given` may be read. Those that are the graph's `own` may not be redefined.
    """
    nodes = list(nodes)
    producer: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producer or name in own:
                raise ModelError(f"node {source_of(node)} defines {name!r} a second time")
            producer[name] = index

    reads: dict[int, list[int]] = {}
    for index, node in enumerate(nodes):
        names = names_read(node)
        for name in names:
            if name not in producer and name not in given:
                raise ModelError(f"node {source_of(node)} reads {name!r}, which nothing defines")
        reads[index] = [producer[name] for name in names if name in producer]
    for name in outputs:
        if name not in producer and name not in given:
            raise ModelError(f"nothing defines the output {name!r}")

    try:
        order = list(TopologicalSorter(reads).static_order())
    except CycleError as error:
        cycle = " -> ".join(str(source_of(nodes[index])) for index in error.args[1][:8])
        raise ModelError(f"the graph has a cycle through the nodes {cycle}") from None
    live = {producer[name] for name in outputs if name in producer}
    for index in reversed(order):
        if index in live:
            live.update(reads[index])
    return [nodes[i] for i in order if i in live], [nodes[i] for i in order if i not in live]
