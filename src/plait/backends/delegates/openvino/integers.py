"""Keeps a cluster's integers within the range in which OpenVINO is exact.

It holds int64 as int32, and some of its kernels compute on integers as float32. Token ids and
masks are far from those limits, so the types are accepted. Instead, each call measures its integer
inputs, and from them bounds every integer in the cluster.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from plait import ops
from plait.ir import I32, I64, Array, Graph, Node, Sizes, Value, describe
from plait.ops.cumulative import Cumulative
from plait.ops.elementwise import Mod, Xor
from plait.ops.indexing import GatherElements, Scatter
from plait.ops.resize import Resample
from plait.ops.selection import ArgExtreme, NonZero

# Takes a cluster's inputs, and gives the reason if OpenVINO may not be exact on them.
Guard: TypeAlias = Callable[[Sequence[Array]], str | None]

WIDE = (I32, I64)
_HELD, _COMPUTED = 2**31 - 1, 2**24
_GATHERS = ops.Gather | ops.GatherND | GatherElements | Resample


def limit(node: Node) -> int:
    """The greatest magnitude of the integers that it may read or write."""
    return _HELD if isinstance(node.op, ops.Movement | ops.Extents | ops.Cast) else _COMPUTED


def magnitude(array: Array) -> int:
    return max(-int(array.min(initial=0)), int(array.max(initial=0)))


class Ranges:
    """What a cluster does with integers."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = {i: value for i, value in enumerate(graph.inputs) if value.dtype in WIDE}
        self._nodes = [
            node for node in graph.nodes if any(v.dtype in WIDE for v in node.inputs + node.outputs)
        ]
        self._constants = {
            value: magnitude(value.data)
            for node in self._nodes
            for value in node.inputs
            if value.data is not None and value.dtype in WIDE
        }

    def guard(self, sizes: Sizes) -> Guard:
        places = tuple(self._inputs)

        @lru_cache(64)
        def surely_fits(*bit_lengths: int) -> bool:
            return not self._excess([2**n - 1 for n in bit_lengths], sizes)

        def check(inputs: Sequence[Array]) -> str | None:
            if surely_fits(*[_bit_length(inputs[i]) for i in places]):
                return None
            return self._excess([magnitude(inputs[i]) for i in places], sizes)

        return check

    def _excess(self, magnitudes: Sequence[int], sizes: Sizes) -> str | None:
        bounds = self._constants | dict(zip(self._inputs.values(), magnitudes, strict=True))
        for node in self._nodes:
            given = [bounds.get(value, _small_bound(value)) for value in node.inputs]
            if node.output.dtype in WIDE:
                bounds[node.output] = _result_bound(node, given, sizes)
            reach = max(*given, bounds.get(node.output, 0), _addresses(node, sizes))
            if reach > limit(node):
                return f"the integers of {describe(node.sources)} may exceed {limit(node):,}"
        return None


def _bit_length(array: Array) -> int:
    """Of the greatest magnitude. One pass is enough where nothing is negative."""
    union = int(np.bitwise_or.reduce(array, None))
    return (union if union >= 0 else magnitude(array)).bit_length()


def _small_bound(value: Value) -> int:
    return {"b": 1, "f": 0}.get(value.dtype.kind, 255)


def _addresses(node: Node, sizes: Sizes) -> int:
    """How many places its indices choose from."""
    op = node.op
    if not isinstance(op, _GATHERS | Scatter):
        return 0
    op, shape = op.gather if isinstance(op, Scatter) else op, sizes.shape(node.inputs[0].shape)
    if isinstance(op, ops.GatherND):
        return math.prod(shape[: op.batch_axes + sizes(node.inputs[1].shape[-1])])
    return max(shape, default=0) if isinstance(op, Resample) else shape[op.axis]


def _result_bound(node: Node, given: Sequence[int], sizes: Sizes) -> int:
    def count(value: Value, *axes: int) -> int:
        return math.prod(sizes(value.shape[axis]) for axis in axes)

    match op := node.op:
        case ops.Extents():
            return max(map(abs, sizes.shape(op.elements)), default=0)
        case ops.Iota():
            return sizes(op.count)
        case ArgExtreme():
            return count(node.inputs[0], op.axis)
        case NonZero():
            return count(node.inputs[0], 0)
        case ops.Add() | ops.Sub():
            return sum(given)
        case ops.Mul():
            return math.prod(given)
        case ops.And() | ops.Or() | Xor():
            return 1 << max(given).bit_length()
        case ops.ReduceSum():
            return given[0] * count(node.inputs[0], *op.axes)
        case Cumulative():
            return given[0] * count(node.inputs[0], op.axis)
        case Scatter(combine=ops.Add()):
            return given[0] + given[2] * sizes(node.inputs[2].type.size)
        case Scatter():
            return max(given[0], given[2])
        case ops.Div() | Mod():
            return given[isinstance(op, Mod)]
    # What is left chooses among its inputs' elements.
    return given[0] if isinstance(op, _GATHERS) else max(given)
