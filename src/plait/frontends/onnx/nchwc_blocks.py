"""Finds the block of channels in a graph that ONNX Runtime has saved with its NCHWc layout.

The block is the vector width of the machine that saved the file, and the file does not state it.
"""

from __future__ import annotations

import platform
from collections.abc import Iterator, Mapping, Sequence

import onnx

from plait.frontends.onnx.structure import subgraphs

DOMAIN = "com.microsoft.nchwc"
NARROW, WIDE = 8, 16


def block_size(graph: onnx.GraphProto) -> int:
    """The only one that fits its convolutions, or else the one that ONNX Runtime assumes here."""
    found = set(_fitting(graph, {}))
    if NARROW in found or not found:
        return NARROW
    return WIDE if WIDE in found else of_this_machine()


def of_this_machine() -> int:
    from llvmlite import binding  # Slow to load, and few models need it.

    if platform.machine().lower() in ("arm64", "aarch64"):
        return WIDE
    return WIDE if binding.get_host_cpu_features().get("avx512f") else NARROW


def _fitting(graph: onnx.GraphProto, outer: Mapping[str, Sequence[int]]) -> Iterator[int | None]:
    """For each node of the domain, the block that it needs, or None if either would do."""
    shapes = {**outer, **{tensor.name: tensor.dims for tensor in graph.initializer}}
    makers = {name: n for n in graph.node if n.domain == DOMAIN for name in n.output}

    def filters(node: onnx.NodeProto | None) -> Sequence[int]:
        is_conv = node is not None and node.op_type == "Conv" and len(node.input) > 1
        shape = shapes.get(node.input[1], ()) if node and is_conv else ()
        return shape if len(shape) == 4 else ()

    for node in graph.node:
        for inner in subgraphs(node):
            yield from _fitting(inner, shapes)
        if node.domain != DOMAIN or not node.input:
            continue
        maker, numbers = makers.get(node.input[0]), {each.name: each.i for each in node.attribute}
        if shape := filters(node):
            is_blocked = maker is not None and maker.op_type != "ReorderOutput"
            yield _of_filters(shape[0], shape[1], is_blocked or numbers.get("group", 1) > 1)
        elif node.op_type == "ReorderOutput" and (shape := filters(maker)):
            yield WIDE if shape[0] - numbers.get("channels", 0) >= NARROW else None
        else:
            yield None


def _of_filters(outputs: int, inputs: int, is_blocked: bool) -> int | None:
    """Channels are padded to whole blocks, but an input of less than one block is read as it is."""
    if outputs % WIDE or (inputs % WIDE == NARROW and (is_blocked or inputs > WIDE)):
        return NARROW
    return WIDE if NARROW <= inputs < WIDE else None
