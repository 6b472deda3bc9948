"""Computes dimensions in ONNX. The exporter leaves those that are no polynomial to its host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper

from plait.ir import I64, Dim, Graph, dims
from plait.support.errors import UnsupportedError
from plait.tools.quantize.network import Network

_OPERATORS: dict[Callable[..., int], str] = {min: "Min", max: "Max"}


def compute_sizes(network: Network, graph: Graph, sizes: Mapping[str, Dim]) -> None:
    """Put nodes first that give each of these names its dimension, as an int64[1]."""
    nodes: list[onnx.NodeProto] = []

    def emit(op_type: str, *inputs: str, **attributes: Any) -> str:
        result = network.fresh(f"size{len(nodes)}")
        nodes.append(helper.make_node(op_type, inputs, [result], **attributes))
        return result

    @cache
    def dimension(size: Dim) -> str:
        if isinstance(size, int):
            return network.constant(f"size_{size}", np.array([size], I64))
        terms = (
            reduce(lambda a, b: emit("Mul", a, b), map(factor, atoms), dimension(coefficient))
            for atoms, coefficient in size.terms
        )
        return reduce(lambda a, b: emit("Add", a, b), terms)

    @cache
    def factor(atom: dims.Atom) -> str:
        if atom.function is operator.floordiv:
            # `Div` rounds towards zero.
            a, b = map(dimension, atom.args)
            return emit("Div", emit("Sub", a, emit("Mod", a, b)), b)
        if atom.function in _OPERATORS:
            return emit(_OPERATORS[atom.function], *map(dimension, atom.args))
        for value in graph.inputs:
            for axis, size in enumerate(value.shape):
                if not atom.function and dims.symbol_name(size) == atom.name:
                    return emit("Shape", str(value.name), start=axis, end=axis + 1)
        raise UnsupportedError(f"cannot compute the dimension {atom.text} from the inputs' shapes")

    results = [helper.make_node("Identity", [dimension(x)], [name]) for name, x in sizes.items()]
    network.nodes[:0] = [*nodes, *results]
