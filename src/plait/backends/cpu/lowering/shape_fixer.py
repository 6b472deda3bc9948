"""Gives each value a tensor, and each node its steps.

Layouts flow forwards. Convolutions and pools write channels last, other results take the order
of their inputs, and a copy appears only where a kernel or the caller needs another.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from plait.backends.cpu.formula import Formula, Fused
from plait.backends.cpu.lowering.conv_layout import channels_last, gemm_conv, margins, padding_of
from plait.backends.cpu.lowering.rules import RULES
from plait.backends.cpu.lowering.schedule import Schedule
from plait.backends.cpu.target import Target
from plait.backends.tensor import Tensor
from plait.ir import Dim, Graph, Node, Value, dims
from plait.ops import Concat, MatMul


def fix_shapes(graph: Graph, target: Target) -> Schedule:
    s = Schedule(target)
    inputs = [s.new(value.dtype, value.shape) for value in graph.inputs]
    s.inputs = [tensor.buffer for tensor in inputs]
    taken = set(s.inputs)
    for value, tensor in zip(graph.outputs, ShapeFixer(graph, s).run(inputs), strict=True):
        s.sources = value.node.sources if value.node else ()
        out = tensor
        in_place = tensor.is_row_major and tensor.fills_buffer and tensor.buffer.data is None
        if not in_place or tensor.buffer in taken:
            out = s.new(value.dtype, value.shape)
            s.copy(out, tensor)
        taken.add(out.buffer)
        s.outputs.append(out)
    return s


class ShapeFixer:
    """Adds one graph's steps to a schedule."""

    def __init__(self, graph: Graph, s: Schedule) -> None:
        self.graph = graph
        self.s = s
        self._tensors: dict[Value, Tensor] = {}
        # A value that only a padded convolution reads is written straight into its padding.
        uses = graph.use_counts()
        self._padded_for = {
            node.inputs[0]: (conv, fill)
            for node in graph.nodes
            if (conv := gemm_conv(node)) and uses[node.inputs[0]] == 1
            if (fill := padding_of(node)) is not None
        }
        self.padded: dict[Value, Tensor] = {}
        # And one that is only concatenated is written straight into its slice.
        self._starts: dict[Value, Dim] = {}  # Of parts, within their concatenations.
        self._part_of = {
            part: node
            for node in graph.nodes
            if isinstance(node.op, Concat)
            for part in node.inputs
            if uses[part] == 1
        }
        self.joined: dict[Value, Tensor] = {}
        # A GEMM packs its weights anyway, so a transposed matrix need not be copied first.
        for node in graph.nodes:
            is_gemm = isinstance(getattr(node.op, "anchor", node.op), MatMul)
            matrix = node.inputs[1].data if is_gemm and uses[node.inputs[1]] == 1 else None
            if matrix is not None and matrix.ndim == 2 and matrix.flags.f_contiguous:
                self._tensors[node.inputs[1]] = s.constant(matrix.T).transposed([1, 0])

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._tensors.update(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph.nodes:
            self.s.sources = node.sources
            results = self._lower(node)
            results = [results] if isinstance(results, Tensor) else results
            self._tensors.update(zip(node.outputs, results, strict=True))
        return [self._tensor(value) for value in self.graph.outputs]

    def allocate(self, value: Value, order: Sequence[int]) -> Tensor:
        if value not in self._padded_for or not order or order[-1] != 1:
            return self.s.new(value.dtype, value.shape, order)
        conv, fill = self._padded_for[value]
        self.padded[value], inside = self.s.framed(
            value.shape, *margins(conv), self.s.constant(fill), channels_last(value.rank)
        )
        return inside

    def allocate_part(self, value: Value, order: Sequence[int]) -> Tensor:
        """Like `allocate`, for a kernel that can write through any strides."""
        node = self._part_of.get(value)
        if node is None:
            return self.allocate(value, order)
        assert isinstance(node.op, Concat)
        axis, whole = node.op.axis, node.output
        if whole not in self.joined:
            self.joined[whole] = self.allocate_part(whole, order)
        if value not in self._starts:
            starts = accumulate((part.shape[axis] for part in node.inputs), initial=0)
            self._starts.update(zip(node.inputs, starts, strict=False))
        part = self.joined[whole].sliced(axis, self._starts[value], value.shape[axis])
        # Across another layout, the kernel's scattered stores would cost more than a copy.
        suits = part.is_adjacent(order[-1] if order else -1)
        return part.sized_as(value.shape) if suits else self.allocate(value, order)

    def _tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            assert value.data is not None
            self._tensors[value] = self.s.constant(value.data)
        return self._tensors[value]

    def _lower(self, node: Node) -> Tensor | Sequence[Tensor]:
        op = node.op
        fused = (
            op
            if isinstance(op, Fused)
            else Fused(op, len(node.inputs), Formula(), node.outputs[0].type)
        )
        own, operands = node.inputs[: fused.arity], node.inputs[fused.arity :]
        site = Site(self, node, fused.formula, list(map(self._tensor, operands)))
        if fused.anchor:
            rule = RULES[type(fused.anchor)]
            tensors = list(map(self._tensor, own[: rule.packs_from]))
            return rule.lower(site, fused.anchor, *tensors, *own[len(tensors) :])
        result = site.result(site.order_like(site.operands))
        self.s.map(result.out, result.operands, fused.formula)
        return result.out


@dataclass(frozen=True)
class Result:
    """Where a kernel's results go, and through what. The operands have the shape of `out`."""

    out: Tensor
    operands: Sequence[Tensor]
    formula: Formula

    @property
    def tensors(self) -> list[Tensor]:
        return [self.out, *self.operands]


@dataclass(frozen=True)
class Site:
    """One node, as its rule sees it."""

    fixer: ShapeFixer
    node: Node
    formula: Formula
    operands: Sequence[Tensor]  # Of the formula.

    @property
    def s(self) -> Schedule:
        return self.fixer.s

    @property
    def value(self) -> Value:
        return self.node.output

    def new(self, order: Sequence[int] = ()) -> Tensor:
        """Memory for the node's result. With channels last, it may lie within a padded tensor."""
        return self.fixer.allocate(self.value, order)

    def result(self, order: Sequence[int] = ()) -> Result:
        aligned = [operand.broadcast(self.value.shape) for operand in self.operands]
        return Result(self.fixer.allocate_part(self.value, order), aligned, self.formula)

    def order_like(self, inputs: Sequence[Tensor]) -> Sequence[int]:
        """The order of the input that matters most: a computed one, and not a broadcast."""
        value = self.value
        whole = [x for x in inputs if x.rank == value.rank and not x.is_broadcast]
        if value in self.fixer.graph.outputs or not whole:
            return ()
        largest = max(
            whole, key=lambda x: (dims.typical(dims.product(x.shape)), x.buffer.data is None)
        )
        # An axis that is short here but long in the result has no place in the order.
        stretched = any(a == 1 != b for a, b in zip(largest.shape, value.shape, strict=True))
        return () if stretched else largest.order
