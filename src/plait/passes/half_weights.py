"""Keeps the float16 and bfloat16 weights of GEMMs in 16 bits, for a backend that widens panels.

Constant folding would turn `Widen(weights)` into a float32 copy. Here it waits for as long as a
GEMM reads it. That GEMM stays an ordinary MatMul, which every rewrite knows, until they are done.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from plait import ops
from plait.ir import F32, Graph, Node, Op, Value, elements
from plait.ir.builder import SMALL
from plait.ops import Builder
from plait.ops.blocks import WideningMatMul
from plait.ops.builder import is_known
from plait.ops.conversion import Widen, widened
from plait.ops.encodings import HALF
from plait.passes import simplify
from plait.passes.patterns import op, var
from plait.passes.rewrite import Rule, rewrite, rule

_MOVEMENTS = (ops.Transpose, ops.Reshape, ops.Slice, ops.Gather)


def keeping(basics: Sequence[Rule]) -> tuple[Rule, ...]:
    """`basics`, but for folding such weights. Any other reader than a GEMM gets a constant."""

    @cache  # Its readers share one copy.
    def wide(weights: Value) -> Value:
        assert weights.data is not None
        return Builder().constant(weights.data.astype(F32))

    @rule(op(Op).where(_may_fold))
    def fold_but_for_weights(b: Builder, root: Value) -> Value | None:
        assert root.node
        if _weights(root):
            return None
        node, held = root.node, list(map(_weights, root.node.inputs))
        if not any(held):
            return simplify.fold_constants.replace(b, root)
        if isinstance(node.op, _MOVEMENTS) and held[0]:
            return widened(b, b.apply(node.op, held[0], *node.inputs[1:]))
        if _is_gemm(node):
            return None
        inputs = [wide(w) if w else x for x, w in zip(node.inputs, held, strict=True)]
        results = b.node(node.op, inputs, [y.type for y in node.outputs]).outputs
        return results[node.outputs.index(root)]

    return tuple(fold_but_for_weights if r is simplify.fold_constants else r for r in basics)


def with_widening_gemms(graph: Graph) -> Graph:
    @cache  # A backend packs once what several GEMMs share.
    def bits(weights: Value) -> Value:
        assert weights.data is not None
        return Builder().constant(weights.data.view(HALF).reshape(weights.data.shape[-2:]))

    @rule(op(ops.MatMul, var("x"), var("matrix")))
    def widen_in_gemm(b: Builder, root: Value, x: Value, matrix: Value) -> Value | None:
        assert root.node
        if not (weights := _weights(matrix)) or not _is_gemm(root.node):
            return None
        return b.reshape(b.apply(WideningMatMul(weights.dtype), x, bits(weights)), root.shape)

    has_any = any(_is_gemm(node) for node in graph.all_nodes())
    return rewrite(graph, [widen_in_gemm]) if has_any else graph


def _may_fold(value: Value) -> bool:
    inputs = value.node.inputs if value.node else ()
    return all(map(is_known, inputs)) or any(map(_weights, inputs))


def _weights(x: Value) -> Value | None:
    """The 16-bit matrix that `x` is the float32 form of."""
    if not x.node or not isinstance(x.op, Widen | ops.Cast) or x.dtype != F32:
        return None
    (source,) = x.node.inputs
    is_large = source.data is not None and source.rank > 1 and source.data.size > SMALL
    return source if is_large and elements.is_half(source.dtype) else None


def _is_gemm(node: Node) -> bool:
    """Whether it multiplies activations by one such matrix."""
    if not isinstance(node.op, ops.MatMul):
        return False
    x, matrix = node.inputs
    is_one = _weights(matrix) is not None and all(size == 1 for size in matrix.shape[:-2])
    return is_one and x.data is None and not _weights(x)
