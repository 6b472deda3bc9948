"""What a lowering is given: one operator of the file, and the values of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from plait.frontends.tflite.contents import Operator, Tensor
from plait.frontends.tflite.context import Caller
from plait.ir import Array, Dim, Value
from plait.ir.builder import SMALL
from plait.ops import Builder, Concat, Reshape
from plait.support.errors import ModelError, UnsupportedError


@dataclass(frozen=True)
class Operation:
    """Its methods check what they hand over. The scope adds the node's name to their errors.

    A quantised tensor's value is its stored integers.
    """

    b: Builder
    operator: Operator
    values: Sequence[Value | None]
    scope: Caller

    @property
    def type(self) -> str:
        return self.operator.type

    @property
    def options(self) -> SimpleNamespace:
        return self.operator.options

    @property
    def inputs(self) -> list[Value]:
        """All of them, of which there is at least one."""
        return [self.input(index) for index in range(max(len(self.values), 1))]

    def optional(self, index: int) -> Value | None:
        return self.values[index] if index < len(self.values) else None

    def input(self, index: int, rank: int | None = None) -> Value:
        if (value := self.optional(index)) is None:
            raise ModelError(f"input {index} is missing")
        if rank is not None and value.rank != rank:
            raise ModelError(f"expected input {index} to have rank {rank}, found {value.type}")
        return value

    def tensor(self, index: int) -> Tensor:
        """What the file says of an input."""
        self.input(index)
        tensor = self.operator.inputs[index]
        assert tensor is not None
        return tensor

    def result(self, index: int = 0) -> Tensor:
        """What the file says of an output. Its shape is only a hint."""
        if index >= len(self.operator.outputs):
            raise ModelError(f"output {index} is missing")
        return self.operator.outputs[index]

    def constant(self, index: int) -> Array:
        if (data := self.input(index).data) is None:
            raise UnsupportedError(f"input {index} must be a constant")
        return data

    def sizes(self, index: int, count: int | None = None) -> list[Dim]:
        """The elements of a small integer input, which data may decide."""
        value = self.input(index)
        self.b.need.kind("i", value.type)
        size = value.type.size
        if not isinstance(size, int):
            raise UnsupportedError(f"input {index} must have a fixed size, found {value.type}")
        if size > SMALL or count not in (None, size):
            expected = f"at most {SMALL}" if count is None else count
            raise ModelError(f"expected {expected} elements in input {index}, found {size}")
        return _elements(self.b, value)

    def integers(self, index: int, count: int | None = None) -> list[int]:
        """The same, for those that must be known at load, such as axes."""
        sizes = self.sizes(index, count)
        known = [size for size in sizes if isinstance(size, int)]
        if len(known) < len(sizes):
            raise UnsupportedError(f"input {index} must be a constant")
        return known

    def assign(self, index: int, value: Value) -> None:
        """Give a new value to the variable tensor that is input `index`."""
        tensor = self.tensor(index)
        if not tensor.is_variable:
            raise ModelError(f"input {index}, {tensor.name!r}, must be a variable tensor")
        self.scope.assign(tensor, self.b.reshape(value, tensor.shape))


def _elements(b: Builder, value: Value) -> list[Dim]:
    """Part by part, so that one size that data decides does not hide those that are known."""
    found: list[Dim] = []
    pending = [value]
    while pending:
        value = pending.pop()
        joins = isinstance(value.op, Concat) and value.op.axis == 0
        if value.node and (joins or isinstance(value.op, Reshape)):
            parts = [part for part in value.node.inputs if part.type.size != 0]
            if all(isinstance(part.type.size, int) for part in parts):
                pending += reversed(parts)
                continue
        found += b.read_sizes(value)
    return found
