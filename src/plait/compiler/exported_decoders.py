"""Makes an ONNX decoder into the step that `Generator` runs, on the kernels of any other."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from plait import ops, passes
from plait.frontends.weights.matrices import Matrix
from plait.frontends.weights.quantise import quantised
from plait.ir import F32, Graph, Module, Value, dims
from plait.ops import Builder
from plait.passes import half_weights, simplify
from plait.passes.paging.rebuild import paged
from plait.passes.patterns import op, var
from plait.passes.rewrite import rewrite, rule
from plait.support.options import QUANTISED

_FLOAT16 = np.dtype(np.float16)


def as_step(module: Module, context: int, precision: str) -> Module:
    is_quantised, basics = precision in QUANTISED, simplify.KEEPING_QUANTISED_WEIGHTS
    rules = basics if is_quantised else half_weights.keeping(basics)
    graph = passes.with_composites(module.graph, rules)
    is_narrow = is_quantised or module.declared[graph.inputs[-1].name].dtype == _FLOAT16
    step = paged(replace(module, graph=graph), context, _FLOAT16 if is_narrow else F32)
    if not is_quantised:
        return step
    return replace(step, graph=_quantised(step.graph, precision), is_quantised=True)


def _quantised(graph: Graph, precision: str) -> Graph:
    """As for other formats, the embeddings and the output layer keep 8 bits."""
    vocabulary = graph.outputs[0].shape[1]

    def matrix(weights: Value, is_transposed: bool) -> Matrix | None:
        if weights.data is None or weights.rank != 2 or weights.dtype != F32:
            return None
        rows = weights.data.T if is_transposed else weights.data
        found = quantised(Matrix(rows), "int8" if len(rows) == vocabulary else precision)
        return found if found.encoding else None

    @rule(op(ops.MatMul, var("x"), var("weights")))
    def projection(b: Builder, x: Value, weights: Value) -> Value | None:
        return found.apply(b, x) if (found := matrix(weights, True)) else None

    @rule(op(ops.Gather, var("table"), var("ids")))
    def embedding(b: Builder, root: Value, table: Value, ids: Value) -> Value | None:
        is_embedding = root.op == ops.Gather(0) and table.shape[0] == vocabulary
        if not is_embedding or not (found := matrix(table, False)):
            return None
        return b.reshape(found.look_up(b, b.reshape(ids, (dims.product(ids.shape),))), root.shape)

    return rewrite(graph, [projection, embedding])
