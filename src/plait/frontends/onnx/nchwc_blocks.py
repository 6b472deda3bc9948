"""Finds the block of channels in a graph that ONNX Runtime has saved with its NCHWc layout.

The block is the vector width of the machine that saved the file, and the file does not state it.
Often a size gives it away. But where all channels come in sixteens, the files of the two kinds of
machine differ only in the order of their filters' elements.
"""

from __future__ import annotations

import platform
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

import onnx

from plait.frontends.onnx.structure import subgraphs

DOMAIN = "com.microsoft.nchwc"
NARROW, WIDE = 8, 16
_MACHINES = {NARROW: "an x86 CPU without AVX-512", WIDE: "an Arm CPU, or one with AVX-512"}


class Block(NamedTuple):
    size: int
    warnings: tuple[str, ...] = ()


def block_of(graph: onnx.GraphProto) -> Block:
    """The only one that fits its nodes, or else the one that ONNX Runtime assumes here."""
    found = set(_fitting(graph, {}, frozenset()))
    # Without filters, nothing depends on the block, and the narrow one divides the other.
    if NARROW in found or not found:
        return Block(NARROW)
    if WIDE in found:
        return Block(WIDE)
    size = of_this_machine()
    warning = (
        "ONNX Runtime saved this model in its NCHWc layout, which depends on the CPU, and the file "
        f"does not show for which. The results are right only if that was {_MACHINES[size]}, like "
        "this one. To be safe, load the original model, or save it at ORT_ENABLE_EXTENDED"
    )
    return Block(size, (warning,))


def of_this_machine() -> int:
    from llvmlite import binding  # Slow to load, and few models need it.

    if platform.machine().lower() in ("arm64", "aarch64"):
        return WIDE
    return WIDE if binding.get_host_cpu_features().get("avx512f") else NARROW


def _fitting(
    graph: onnx.GraphProto, outer: Mapping[str, onnx.TensorProto], outer_blocked: Set[str]
) -> Iterator[int | None]:
    """For each node that depends on the block, the one that it needs, or None if either fits."""
    weights = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    blocked = set(outer_blocked)
    padded: dict[str, int] = {}  # The channels of each convolution's result.
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _fitting(inner, weights, blocked)
        is_own = node.domain == DOMAIN
        if not is_own and blocked.isdisjoint(node.input):
            continue
        first, second = [*node.input, "", ""][:2]
        operand, numbers = weights.get(second), {each.name: each.i for each in node.attribute}
        if is_own and node.op_type == "ReorderOutput":
            if padded.get(first, 0) - numbers.get("channels", 0) >= NARROW:
                yield WIDE
            continue
        # Standard operators pass the layout on.
        blocked.update(filter(None, node.output))
        if is_own and node.op_type == "Conv":
            shape = list(operand.dims) if operand else []
            yield _of_filters(shape, numbers.get("group", 1), first in blocked)
            padded.update(zip(node.output, shape[:1], strict=False))
        elif node.op_type == "Reshape" and operand:
            yield from _of_broadcast(operand)


def _of_filters(shape: Sequence[int], groups: int, is_blocked: bool) -> int | None:
    """Channels are padded to whole blocks, but an input of less than one block is read as it is."""
    if len(shape) != 4:
        return None
    outputs, inputs = shape[:2]
    if groups > 1 and inputs > 1:  # Unless it is depthwise, each group has whole blocks.
        return NARROW if inputs % WIDE or outputs // groups % WIDE else None
    if outputs % WIDE or (inputs % WIDE == NARROW and (is_blocked or inputs > WIDE)):
        return NARROW
    return WIDE if NARROW <= inputs < WIDE else None


def _of_broadcast(shape: onnx.TensorProto) -> Iterator[int]:
    """To be broadcast, a blocked tensor is given its five axes, of which the last is the block."""
    if list(shape.dims) == [5] and shape.data_type == shape.INT64 and not shape.external_data:
        with suppress(ValueError):  # The importer will say how it is damaged.
            yield from {NARROW, WIDE} & {int(onnx.numpy_helper.to_array(shape)[-1])}
