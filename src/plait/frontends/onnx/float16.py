"""Keeps float32 between the operators of a float16 or bfloat16 model, as ONNX Runtime's CPU does.

Rounding after each operator would overflow wherever an intermediate passes 65,504, as the squares
in a spelt-out norm do. So while a model is imported, a tensor of float16 is a *pending* cast: it
has the type that the model gives it, but each operator looks through it to the float32 value. The
cast is live only where the tensor is stored: as an output, or in a sequence.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from plait import ops
from plait.frontends.onnx.structure import subgraphs
from plait.ir import BOX, F32, DType, TensorType, Value, elements
from plait.ir.builder import SMALL
from plait.ops import Builder
from plait.ops.conversion import Widen, widened
from plait.ops.host import HostCall

# The lowerings of these need no float32 constant. What the second kind give may be looked into.
_READ_WEIGHTS = ("MatMul", "Gemm", "FusedMatMul", "Attention", "Gather", "Transpose")
_PASS_WEIGHTS = ("Cast", "Identity")


def is_half(x: Value) -> bool:
    return elements.is_half(x.dtype)


def pending(b: Builder, x: Value, dtype: DType | None) -> Value:
    """`x` as a tensor of the model's type `dtype`, if that is a half and x is its float32 form."""
    if dtype is None or not elements.is_half(dtype):
        return x
    if x.type == BOX:
        return b.host(HostCall((BOX,), label="round", function=partial(_round_box, dtype)), x)[0]
    if x.dtype != F32:
        return x
    # Not `b.cast`, which would fold a small constant and so round it.
    return b.node(ops.Cast(dtype), [x], [TensorType(dtype, x.shape)]).output


def unrounded(b: Builder, x: Value) -> Value:
    """The float32 form of a tensor of float16. Any other value is left as it is."""
    if not is_half(x):
        return x
    if x.node and isinstance(x.op, ops.Cast) and x.node.inputs[0].dtype == F32:
        return x.node.inputs[0]
    return widened(b, x)


def rounded(b: Builder, x: Value, dtype: DType) -> Value:
    """An explicit cast to a half, whose rounding the operators after it do see."""
    return pending(b, widened(b, b.cast(x, dtype)), dtype)


def stored(b: Builder, x: Value) -> Value:
    """A constant of float16 is widened where it is defined, so that all its readers share that."""
    if x.data is None or not is_half(x):
        return x
    return pending(b, b.constant(x.data.astype(F32)), x.dtype)


def needing_constants(graph: onnx.GraphProto) -> set[str]:
    """The names that must be `stored`. Other weights stay 16-bit, for the compiler to decide on."""
    names: set[str] = set()
    sources: dict[str, list[str]] = {}
    for node in _all_nodes(graph):
        if node.op_type in _PASS_WEIGHTS:
            for name in node.output:
                sources.setdefault(name, []).extend(node.input)
        elif node.op_type not in _READ_WEIGHTS:
            names.update(node.input)
    waiting = list(names)
    while waiting:
        names.update(found := sources.pop(waiting.pop(), []))
        waiting += found
    return names


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from _all_nodes(inner)


def folded(b: Builder, x: Value) -> Value:
    """As `unrounded`, but weights that have stayed 16-bit become a constant."""
    x = unrounded(b, x)
    if x.node and isinstance(x.op, Widen) and (data := x.node.inputs[0].data) is not None:
        return b.constant(data.astype(x.dtype))
    return x


def is_stored_table(b: Builder, x: Value) -> bool:
    """Whether it is a constant of the file. Only smaller ones are computed during an import."""
    data = unrounded(b, x).data if x.data is None else x.data
    return data is not None and data.size > SMALL


def stand_in(x: Value, wide: Value) -> Value:
    """A value of the type of `x`, which is a constant if its float32 form is."""
    if wide is x or wide.data is None:
        return x
    with np.errstate(over="ignore"):
        return replace(x, node=None, data=wide.data.astype(x.dtype))


def pending_from_the_end(
    b: Builder, values: Sequence[Value], dtypes: Sequence[DType | None]
) -> list[Value]:
    """A control-flow node and its subgraph list the same tensors, but for the first few."""
    aligned = [*[None] * len(values), *dtypes][len(dtypes) :]
    return [pending(b, x, dtype) for x, dtype in zip(values, aligned, strict=True)]


@dataclass
class Border:
    """The model's own types of the tensors that enter and leave a node's subgraphs as float32."""

    arguments: Sequence[DType | None]
    results: Sequence[DType | None] = ()

    def learn(self, results: Sequence[Value]) -> None:
        pairs = zip(results, self.results, strict=True)
        self.results = [before if y.type == BOX else y.dtype for y, before in pairs]


def _round_box(dtype: DType, box: Any) -> list[Any]:
    if isinstance(box, list):
        return [[_round_box(dtype, item)[0] for item in box]]
    with np.errstate(over="ignore"):
        return [box.astype(dtype) if isinstance(box, np.ndarray) and box.dtype == F32 else box]
