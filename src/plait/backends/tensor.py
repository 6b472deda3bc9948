"""Tensors as strides over buffers.

A layout is only an order of strides, so channels-last needs no ops of its own, and transposes,
slices, broadcasts and most reshapes cost nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from plait.ir import Array, Dim, DType, Shape, dims


@dataclass(eq=False)
class Buffer:
    size: Dim  # In bytes.
    data: Array | None = None  # The bytes of a constant.


@dataclass(frozen=True)
class Tensor:
    """Offset and strides count elements. An axis of size one has stride zero."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @classmethod
    def dense(cls, buffer: Buffer, dtype: DType, shape: Shape, order: Sequence[int] = ()) -> Tensor:
        """`order` lists the axes from the outermost to the innermost; by default, row-major."""
        strides: list[Dim] = [0] * len(shape)
        stride: Dim = 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], stride = stride, stride * shape[axis]
        return cls(buffer, dtype, (), ()).strided(zip(shape, strides, strict=True))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def axes(self) -> list[tuple[Dim, Dim]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost. Broadcast ones come first."""
        steps = [dims.typical(stride) or np.inf for stride in self.strides]
        return sorted(range(self.rank), key=lambda axis: -steps[axis])

    @property
    def is_broadcast(self) -> bool:
        return any(stride == 0 and size != 1 for size, stride in self.axes)

    @property
    def fills_buffer(self) -> bool:
        size = dims.product(self.shape) * self.dtype.itemsize
        return self.offset == 0 and size == self.buffer.size and not self.is_broadcast

    @property
    def is_row_major(self) -> bool:
        return self.strides == Tensor.dense(self.buffer, self.dtype, self.shape).strides

    def is_adjacent(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def array(self) -> Array | None:
        """The elements, if they are known before any call."""
        numbers = (self.offset, *self.shape, *self.strides)
        if self.buffer.data is None or not all(isinstance(number, int) for number in numbers):
            return None
        if 0 in self.shape:
            return np.empty(dims.known(self.shape), self.dtype)
        offset, *strides = dims.known(n * self.dtype.itemsize for n in (self.offset, *self.strides))
        return np.ndarray(dims.known(self.shape), self.dtype, self.buffer.data, offset, strides)

    def strided(self, axes: Iterable[tuple[Dim, Dim]]) -> Tensor:
        """The same origin with other axes, each a size and a stride."""
        pairs = [(size, 0 if size == 1 else stride) for size, stride in axes]
        shape, strides = tuple(n for n, _ in pairs), tuple(s for _, s in pairs)
        return Tensor(self.buffer, self.dtype, shape, strides, self.offset)

    def transposed(self, order: Iterable[int]) -> Tensor:
        axes = self.axes
        return self.strided(axes[axis] for axis in order)

    def sliced(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
        axes, stride = self.axes, self.strides[axis]
        axes[axis] = count, stride * step
        return replace(self.strided(axes), offset=self.offset + start * stride)

    def resized(self, axis: int, size: Dim) -> Tensor:
        """With another formula for an axis's size, which the graph's checks prove equal."""
        return self.sliced(axis, 0, size)

    def sized_as(self, shape: Shape) -> Tensor:
        """With other formulas for all its sizes, which the graph's checks prove equal."""
        return self.strided(zip(shape, self.strides, strict=True))

    def split(self, axis: int, *sizes: Dim) -> Tensor:
        axes, axis = self.axes, axis % self.rank
        stride = self.strides[axis]
        parts = [(n, stride * dims.product(sizes[i + 1 :])) for i, n in enumerate(sizes)]
        return self.strided(axes[:axis] + parts + axes[axis + 1 :])

    def broadcast(self, shape: Shape) -> Tensor:
        axes = [(1, 0)] * (len(shape) - self.rank) + self.axes

        def stride_for(wanted: Dim, size: Dim, stride: Dim) -> Dim:
            # A symbolic size may turn out to be one, and then its stride must be zero.
            surely_equal = size == wanted or dims.equal(size, 1) is False
            return stride if surely_equal else stride * dims.minimum(size - 1, 1)

        return self.strided((n, stride_for(n, *axis)) for n, axis in zip(shape, axes, strict=True))

    def reshaped(self, shape: Shape) -> Tensor | None:
        """A view of that shape, if one exists: no new axis may straddle a jump in memory."""
        (merged,) = coalesce([self], 0, self.rank)
        runs = merged.axes
        axes: list[tuple[Dim, Dim]] = []
        covered: Dim = 1
        for size in reversed(shape):
            axes.append((size, runs[-1][1] * covered))
            covered *= size
            if len(runs) > 1 and covered == runs[-1][0]:
                runs.pop()
                covered = 1
        return self.strided(reversed(axes)) if len(runs) == 1 else None


def coalesce(tensors: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    """Merge the axes in a range wherever all the tensors allow it, leaving at least one."""
    runs: list[tuple[Dim, list[Dim]]] = []
    for axis in range(start, stop):
        size, strides = tensors[0].shape[axis], [tensor.strides[axis] for tensor in tensors]
        if size == 1:
            continue
        if runs and runs[-1][1] == [stride * size for stride in strides]:
            size *= runs.pop()[0]
        runs.append((size, strides))
    runs = runs or [(1, [0] * len(tensors))]
    return [
        tensor.strided(tensor.axes[:start] + [(n, s[i]) for n, s in runs] + tensor.axes[stop:])
        for i, tensor in enumerate(tensors)
    ]
