"""Gives each value a tensor, and each node its steps.

Layouts flow forwards. Convolutions and pools write channels last, other results take the order
of their inputs, and a copy appears only where a kernel or the caller needs another.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from plait import ops
from plait.backends.cpu.formula import Fused
from plait.backends.cpu.kernels import attention, movement, normalise, reduce
from plait.backends.cpu.shapes import products
from plait.backends.cpu.shapes.products import Result, channels_last
from plait.backends.cpu.shapes.schedule import Schedule, innermost
from plait.backends.cpu.shapes.tensor import Tensor, coalesce
from plait.backends.cpu.target import Target
from plait.ir import F32, Graph, Node, Value, dims


def fix_shapes(graph: Graph, target: Target) -> Schedule:
    return _Fixer(graph, target).run()


class _Fixer:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.s = Schedule(target)
        self.tensors = {value: self.s.new(value.dtype, value.shape) for value in graph.inputs}
        self.s.inputs = [tensor.buffer for tensor in self.tensors.values()]
        # A value that only a padded convolution reads is written straight into its padding.
        uses = graph.use_counts()
        self.padded_for = {
            node.inputs[0]: conv
            for node in graph.nodes
            if (conv := _product_conv(node)) and uses[node.inputs[0]] == 1
        }
        self.padded: dict[Value, Tensor] = {}

    def run(self) -> Schedule:
        s = self.s
        for node in self.graph.nodes:
            s.sources = node.sources
            self.tensors[node.output] = self._lower(node, [self._tensor(v) for v in node.inputs])
        taken = set(s.inputs)
        for value in self.graph.outputs:
            s.sources = value.node.sources if value.node else ()
            out = tensor = self._tensor(value)
            in_place = tensor.is_row_major and tensor.fills_buffer and tensor.buffer.data is None
            if not in_place or tensor.buffer in taken:
                out = s.new(value.dtype, value.shape)
                s.copy(out, tensor)
            taken.add(out.buffer)
            s.outputs.append(out)
        return s

    def _tensor(self, value: Value) -> Tensor:
        if value not in self.tensors:
            assert value.data is not None
            self.tensors[value] = self.s.constant(value.data)
        return self.tensors[value]

    def _new(self, value: Value, order: Sequence[int] = ()) -> Tensor:
        conv = self.padded_for.get(value)
        if conv and order and order[-1] == 1:
            zero = self.s.constant(np.zeros((), F32))
            whole, inside = self.s.framed(
                value.shape, *products.margins(conv), zero, channels_last(value.rank)
            )
            self.padded[value] = whole
            return inside
        return self.s.new(value.dtype, value.shape, order)

    def _order_like(self, value: Value, inputs: Sequence[Tensor]) -> Sequence[int]:
        """The order of the input that matters most: a computed one, and not a broadcast."""
        whole = [x for x in inputs if x.rank == value.rank and not x.is_broadcast]
        if value in self.graph.outputs or not whole:
            return ()
        largest = max(
            whole, key=lambda x: (dims.typical(dims.product(x.shape)), x.buffer.data is None)
        )
        # An axis that is short here but long in the result has no place in the order.
        stretched = any(a == 1 != b for a, b in zip(largest.shape, value.shape, strict=True))
        return () if stretched else largest.order

    def _lower(self, node: Node, inputs: list[Tensor]) -> Tensor:
        s, value = self.s, node.output
        match node.op:
            case ops.Reshape():
                return s.reshaped(inputs[0], value.shape)
            case ops.Transpose() as transpose:
                return inputs[0].transposed(transpose.order)
            case ops.Expand():
                return inputs[0].broadcast(value.shape)
            case ops.Slice(axis, start, count, step):
                return inputs[0].sliced(axis, start, count, step)
            case ops.Concat(axis):
                out = self._new(value, self._order_like(value, inputs))
                starts = accumulate((part.shape[axis] for part in inputs), initial=0)
                for part, start in zip(inputs, starts, strict=False):
                    s.copy(out.sliced(axis, start, part.shape[axis]), part)
            case ops.Pad(before, after):
                x, fill = inputs
                out, inside = s.framed(x.shape, before, after, fill, self._order_like(value, [x]))
                s.copy(inside, x)
            case ops.Extents(elements):
                out = self._new(value)
                s.add(movement.extents, s.reshaped(out, (len(elements),)), elements=elements)
            case ops.Iota():
                s.add(movement.iota, out := self._new(value))
            case ops.Gather() | ops.GatherND() as op:
                _gather(s, op, out := self._new(value), *inputs)
            case ops.Reduce() as op:
                _reduce(s, op, out := self._new(value, inputs[0].order), inputs[0])
            case ops.Softmax(axis):
                x = s.with_innermost(inputs[0], axis)
                out = s.new(F32, x.shape, order := innermost(x.order, axis))
                rows = coalesce([out.transposed(order), x.transposed(order)], 0, x.rank - 1)
                s.add(normalise.softmax, *rows, pointwise_from=1)
            case ops.Attention() as op:
                q = inputs[0].broadcast(value.shape[:-1] + inputs[0].shape[-1:])
                # In the order of the queries, the heads are usually merged again without a copy.
                out = s.new(F32, value.shape, innermost(q.order, value.rank - 1))
                _attention(s, op, out, q, *inputs[1:])
            case Fused() as op:
                return self._fused(node, op, inputs[: op.arity], inputs[op.arity :])
            case op:
                raise AssertionError(f"{op.name} is supported, but has no rule")
        return out

    def _fused(self, node: Node, op: Fused, inputs: list[Tensor], operands: list[Tensor]) -> Tensor:
        s, value = self.s, node.output

        def result(order: Sequence[int]) -> Result:
            aligned = [operand.broadcast(value.shape) for operand in operands]
            return Result(self._new(value, order), aligned, op.formula)

        match op.anchor:
            case None:
                r = result(self._order_like(value, operands))
                s.map(r.out, r.operands, op.formula)
            case ops.MatMul():
                products.matmul(s, r := result(()), *inputs)
            case ops.Conv() as conv if _product_conv(node):
                x = self.padded.get(node.inputs[0]) or products.readable_by_conv(s, conv, inputs[0])
                products.conv(s, r := result(channels_last(value.rank)), conv, x, inputs[1])
            case ops.Windowed() as windowed:
                products.window(s, r := result(channels_last(value.rank)), windowed, *inputs)
            case ops.LayerNorm() as norm:
                x = s.with_innermost(inputs[0], *norm.axes)
                _layer_norm(s, norm, r := result(innermost(x.order, *norm.axes)), x)
            case anchor:
                raise AssertionError(f"{anchor.name} takes no epilogue")
        return r.out


def _product_conv(node: Node) -> ops.Conv | None:
    """The node's convolution, if the product kernel runs it."""
    conv = node.op.anchor if isinstance(node.op, Fused) else None
    if not isinstance(conv, ops.Conv):
        return None
    filters = node.inputs[1]
    return None if products.is_depthwise(conv, filters.shape, filters.data) else conv


def _gather(
    s: Schedule, op: ops.Gather | ops.GatherND, out: Tensor, x: Tensor, indices: Tensor
) -> None:
    if isinstance(op, ops.Gather):
        first, depth = op.axis, 1
        picks = dims.product(indices.shape)
        indices = s.reshaped(indices, (1, picks, 1))
    else:
        first, (depth,) = op.batch_axes, dims.known(indices.shape[-1:])
        picks = dims.product(indices.shape[first:-1])
        indices = s.reshaped(indices, (dims.product(indices.shape[:first]), picks, depth))
    outer, width = dims.product(x.shape[:first]), dims.product(x.shape[first + depth :])
    x = s.reshaped(x, (outer, *x.shape[first : first + depth], width))
    s.add(
        movement.gather,
        s.reshaped(out, (outer, picks, width)),
        x,
        indices.broadcast((outer, picks, depth)),
    )


def _reduce(s: Schedule, op: ops.Reduce, out: Tensor, x: Tensor) -> None:
    kept = [axis for axis in x.order if axis not in op.axes]
    reduced = [axis for axis in x.order if axis in op.axes]
    (x,) = coalesce([x.transposed(kept + reduced)], len(kept), x.rank)
    out, x = coalesce([out.transposed(kept), x], 0, len(kept))
    if x.strides[out.rank - 1] == 1:
        x = x.transposed([*range(out.rank, x.rank), *range(out.rank)])
        s.add(reduce.reduce_across, out, x, kind=type(op))
    else:
        s.add(reduce.reduce_along, out, x, kind=type(op))


def _layer_norm(s: Schedule, op: ops.LayerNorm, result: Result, x: Tensor) -> None:
    order, outer = innermost(x.order, *op.axes), x.rank - len(op.axes)
    tensors = coalesce(
        [t.transposed(order) for t in (result.out, x, *result.operands)], outer, x.rank
    )
    s.add(
        normalise.layer_norm,
        *coalesce(tensors, 0, outer),
        pointwise_from=1,
        formula=result.formula,
        row_rank=tensors[0].rank - outer,
        epsilon=op.epsilon,
        centred=op.centred,
    )


def _attention(
    s: Schedule,
    op: ops.Attention,
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    *masks: Tensor,
) -> None:
    *heads, query_count, value_size = out.shape
    key_count, key_size = values.shape[-2], keys.shape[-1]
    s.add(
        attention.attention,
        out,
        q.resized(-1, key_size),
        keys.broadcast((*heads, key_count, key_size)),
        values.broadcast((*heads, key_count, value_size)),
        *(mask.broadcast((*heads, query_count, key_count)) for mask in masks),
        op=op,
    )
