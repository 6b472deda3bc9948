"""Forms of branches and loops whose types are the same on every path."""

from __future__ import annotations

from collections.abc import Sequence

from plait.backends.delegates.export.movement import cut
from plait.backends.delegates.export.writer import NoForm, OnnxTensor, Writer, form
from plait.ir import BOOL, I64, Shape, Value, dims
from plait.ops.control import If, Loop, Nested


def _require_plain(op: Nested) -> None:
    if op.defines:
        raise NoForm("the sizes of its results depend on the path taken")
    if any(graph.checks for graph in op.graphs):
        raise NoForm("a region has checks that apply only if it runs")


@form(If)
def branch(w: Writer, op: If, *inputs: Value) -> Sequence[OnnxTensor]:
    _require_plain(op)
    then, otherwise = (
        w.region(graph, captures, {})
        for graph, captures in zip(op.graphs, op.captures(inputs), strict=True)
    )
    dtypes = [result.dtype for result in op.results]
    return w.results("If", inputs[:1], dtypes, then_branch=then, else_branch=otherwise)


@form(Loop)
def loop(w: Writer, op: Loop, *inputs: Value) -> Sequence[OnnxTensor]:
    _require_plain(op)
    types = [value.type for value in w.node.outputs]
    iteration, going = w.fresh(I64), w.fresh(BOOL)
    carried = {w.fresh(type_.dtype): type_.shape for type_ in types[: op.carried]}
    arguments: list[Value | OnnxTensor] = [iteration, *carried, *op.captures(inputs)[0]]
    body = w.region(op.graphs[0], arguments, {iteration: (), going: (), **carried})
    results = w.results("Loop", inputs[: op.operand_count], [y.dtype for y in types], body=body)
    stacks = zip(results[op.carried :], types[op.carried :], strict=True)
    return *results[: op.carried], *(_filled_up(w, rows, type_.shape) for rows, type_ in stacks)


def _filled_up(w: Writer, rows: OnnxTensor, shape: Shape) -> OnnxTensor:
    """ONNX stacks one row for each iteration, and the IR may have room for more."""
    size = dims.product(shape)
    spare = w.op("Expand", w.constant(0, rows.dtype), w.sizes([size]))
    flat = w.op("Concat", w.reshape(rows, (-1,)), spare, axis=0)
    return w.reshape(cut(w, flat, 0, 0, size), shape)
