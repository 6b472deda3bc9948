"""The builder that importers, decompositions and rewrites use.

It folds small tensors as it goes, symbolic ones included. That is how Shape, Gather and Concat
have become a tuple of dimensions by the time that a Reshape asks for its target.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from plait.ir import (
    I64,
    Array,
    Check,
    Dim,
    DType,
    Op,
    Poly,
    Sizes,
    TensorType,
    Value,
    describe,
    dims,
)
from plait.ir.builder import SMALL, GraphBuilder
from plait.ir.checks import ShapeError
from plait.ir.faults import IndexOutOfRange
from plait.ir.operators import ACTIVE
from plait.ops import elementwise as ew
from plait.ops.generators import Extents
from plait.ops.host import HostOp, ReadSizes
from plait.ops.matmul import MatMul
from plait.ops.movement import Reshape, Transpose
from plait.ops.primitive import Primitive
from plait.support.limits import require_memory

Operand: TypeAlias = Value | float

_OPERATORS: dict[str, Op] = {
    "+": ew.Add(), "-": ew.Sub(), "*": ew.Mul(), "/": ew.Div(), "unary -": ew.Neg(), "@": MatMul(),
    "<": ew.Less(), "<=": ew.LessEqual(), "&": ew.And(), "|": ew.Or(), "~": ew.Not(),
}  # fmt: skip


def contents(value: Value) -> Array | None:
    """The elements of a small integer or boolean tensor as dimensions, if they are known."""
    if isinstance(value.op, Extents):
        return value.op.evaluate()
    data = value.data
    small = data is not None and data.dtype.kind in "biu" and data.size <= SMALL
    return data.astype(object) if small and data is not None else None


def is_known(value: Value) -> bool:
    """Whether it is a constant, or holds only dimensions."""
    return value.data is not None or type(value.op) is Extents


def _wraps(elements: Array, dtype: DType) -> bool:
    if dtype.kind == "b":
        return False
    limits = np.iinfo(dtype)
    return any(not limits.min <= n <= limits.max for n in elements.flat if isinstance(n, int))


@dataclass(frozen=True)
class Counter:
    """Set on a body's builder, it lets slices assume that the loop ends in time."""

    value: Value
    safe_iterations: list[Dim]  # Each slice that does so adds for how many iterations it is whole.


class Builder(GraphBuilder):
    def __init__(self, checks: Iterable[Check] = (), parent: Self | None = None) -> None:
        super().__init__(checks, parent)
        self.counter: Counter | None = None
        self._read: dict[Value, list[Dim]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, Python's operators on values build with this builder."""
        token = ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)

    def operator(self, symbol: str, *operands: Operand) -> Value:
        return self.elementwise(_OPERATORS[symbol], *operands)

    def host(self, op: HostOp, *inputs: Value) -> tuple[Value, ...]:
        outputs = self.node(op, inputs, op.results).outputs
        if op.defines:
            self.definitions.append(outputs[0])
        return outputs

    def read_sizes(self, value: Value, *, signed: bool = True) -> list[Dim]:
        """The elements of an integer tensor of fixed shape, as dimensions.

        Those that depend on data become new symbols. This is the only way in which data decides a
        size, so a backend always knows its results' shapes before it runs.
        """
        known = contents(value) if value.data is None else value.data.astype(object)
        if known is not None:
            return list(known.flat)
        if self.parent and self.is_outer(value):
            return self.parent.read_sizes(value, signed=signed)
        if value not in self._read:
            (count,) = dims.known([value.type.size])
            symbols = self._read[value] = [dims.fresh(signed=signed) for _ in range(count)]
            self.host(ReadSizes((value.type,), tuple(map(str, symbols))), value)
        return list(self._read[value])

    def apply(self, op: Op, *inputs: Value) -> Value:
        (result,) = op.result_types(self.need, *(value.type for value in inputs))
        return self.fold(op, inputs, result, SMALL) or self.node(op, inputs, [result]).output

    def fold(self, op: Op, inputs: Sequence[Value], result: TensorType, limit: int) -> Value | None:
        """The result of `op`, if it is known already and has at most `limit` elements."""
        if not all(map(is_known, inputs)):
            return None
        static = all(isinstance(size, int) for size in result.shape)
        if not isinstance(op, Primitive) or not static or not op.is_static:
            return None
        size = Sizes({})(result.size)
        data = [value.data for value in inputs if value.data is not None]
        try:
            if len(data) == len(inputs) and size <= limit:
                return self._folded(op, result, data)
            known = [array for array in map(contents, inputs) if array is not None]
            tracked = op.track(*known) if len(known) == len(inputs) and size <= SMALL else None
        except IndexOutOfRange as error:
            raise ShapeError(f"{describe(self.sources)}: {error}") from None
        if tracked is None or _wraps(tracked, result.dtype):
            return None
        return self.extents(tracked, result.dtype)

    def _folded(self, op: Primitive, result: TensorType, data: Sequence[Array]) -> Value:
        total = self.tally.folded_bytes + Sizes({})(result.size) * result.dtype.itemsize
        require_memory(total, f"{describe(self.sources)}: the constants folded so far")
        array = op.run(result, *data)
        if not any(np.may_share_memory(array, each) for each in data):
            self.tally.folded_bytes = total
        return self.constant(array)

    def extents(self, elements: Array | Sequence[Dim] | Dim, dtype: DType = I64) -> Value:
        """A tensor of dimensions."""
        array = np.asarray(elements, dtype=object)
        if not any(isinstance(element, Poly) for element in array.flat):
            return self.constant(array, dtype)
        op = Extents(tuple(array.flat), array.shape, dtype)
        return self.node(op, (), op.result_types(self.need)).output

    def elementwise(self, op: Op, *operands: Operand) -> Value:
        """Apply `op`, giving plain numbers the type of the last tensor."""
        dtype = [operand.dtype for operand in operands if isinstance(operand, Value)][-1]
        values = (x if isinstance(x, Value) else self.constant(x, dtype) for x in operands)
        return self.apply(op, *values)

    def minimum(self, a: Operand, b: Operand) -> Value:
        return self.elementwise(ew.Min(), a, b)

    def maximum(self, a: Operand, b: Operand) -> Value:
        return self.elementwise(ew.Max(), a, b)

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.elementwise(ew.Where(), condition, a, b)

    def exp(self, x: Value) -> Value:
        return self.apply(ew.Exp(), x)

    def sqrt(self, x: Value) -> Value:
        return self.apply(ew.Sqrt(), x)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.apply(ew.Cast(dtype), x)

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        shape = tuple(shape)
        return x if x.shape == shape else self.apply(Reshape(shape), x)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        """With new axes of size one, which are numbered as in the result."""
        rank = x.rank + len(axes)
        moves = tuple(axis for axis in range(rank) if axis not in axes)
        sizes = dict(zip(moves, x.shape, strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(rank))
        return self.apply(Reshape(shape, moves), x) if axes else x

    def squeeze(self, x: Value, *axes: int, drops_time: bool = False) -> Value:
        kept = [axis for axis in range(x.rank) if axis not in axes]
        moves = tuple(kept.index(axis) if axis in kept else None for axis in range(x.rank))
        shape = tuple(x.shape[axis] for axis in kept)
        return self.apply(Reshape(shape, moves, drops_time), x) if axes else x

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(order)
        return x if order == tuple(range(x.rank)) else self.apply(Transpose(order), x)

    def transpose_matrices(self, x: Value) -> Value:
        return self.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))
