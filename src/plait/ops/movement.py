"""Ops that rearrange elements by their positions alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plait.ir import Array, Needs, Shape, TensorType, dims
from plait.ops.primitive import Movement


@dataclass(frozen=True)
class Reshape(Movement):
    """Shapes do not tell axes of size one apart, so an importer may add what the model says."""

    shape: Shape
    # For each axis of the input, that of the result; or None if it is dropped.
    moves: tuple[int | None, ...] | None = field(default=None, compare=False, repr=False)
    # It takes the only step of a recurrent layer.
    drops_time: bool = field(default=False, compare=False, repr=False)

    def infer(self, need: Needs, x: TensorType) -> TensorType:
        for size in self.shape:
            need.at_most(0, size, "expected a size of at least {}, found {}")
        need.equal(x.size, dims.product(self.shape), "cannot reshape {} elements into {}")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(dims.known(self.shape))


@dataclass(frozen=True)
class Transpose(Movement):
    """Axis i of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def infer(self, need: Needs, x: TensorType) -> TensorType:
        complaint = f"{list(self.order)} is not an order of {x.rank} axes"
        need.that(sorted(self.order) == list(range(x.rank)), complaint)
        return x.with_shape(tuple(x.shape[axis] for axis in self.order))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Expand(Movement):
    """Broadcast the input and `shape` against each other."""

    shape: Shape

    def infer(self, need: Needs, x: TensorType) -> TensorType:
        for size in self.shape:
            need.at_most(0, size, "expected a size of at least {}, found {}")
        return x.with_shape(need.broadcast(x.shape, self.shape))

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, dims.known(self.shape)))


@dataclass(frozen=True)
class Slice(Movement):
    """`count` elements along an axis, from `start` on. Whoever builds it keeps them in range."""

    axis: int
    start: dims.Dim
    count: dims.Dim
    step: int = 1

    def infer(self, need: Needs, x: TensorType) -> TensorType:
        need.axis(self.axis, x.rank)
        return x.with_shape((*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :]))

    def evaluate(self, x: Array) -> Array:
        start, count = dims.known((self.start, self.count))
        return x.take(start + self.step * np.arange(count), self.axis)


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    def infer(self, need: Needs, *parts: TensorType) -> TensorType:
        need.kind("biuf", *parts)
        shape = list(parts[0].shape)
        need.axis(self.axis, len(shape))
        for part in parts[1:]:
            need.that(part.rank == len(shape), f"ranks differ: {len(shape)} and {part.rank}")
            for axis, size in enumerate(part.shape):
                if axis == self.axis:
                    shape[axis] += size
                else:
                    shape[axis] = need.equal(shape[axis], size, f"axis {axis} has {{}} and {{}}")
        return parts[0].with_shape(tuple(shape))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Movement):
    """Surround the first input with the second, a scalar."""

    before: Shape
    after: Shape

    def infer(self, need: Needs, x: TensorType, fill: TensorType) -> TensorType:
        need.kind("biuf", x, fill)
        need.that(fill.rank == 0, f"the padding value must be a scalar, found {fill}")
        need.that(len(self.before) == len(self.after) == x.rank, f"wrong number of pads for {x}")
        for amount in self.before + self.after:
            need.at_most(0, amount, "expected padding of at least {}, found {}")
        sides = zip(self.before, x.shape, self.after, strict=True)
        return x.with_shape(tuple(before + size + after for before, size, after in sides))

    def evaluate(self, x: Array, fill: Array) -> Any:
        widths = list(zip(dims.known(self.before), dims.known(self.after), strict=True))
        return np.pad(x, widths, constant_values=fill) if widths else x
