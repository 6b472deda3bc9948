"""The shape fixer's result, and the means that all its rules share to build it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from plait.backends.cpu.dsl import Kernel, Layout, Traced
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import elementwise
from plait.backends.cpu.kernels.movement import transpose
from plait.backends.cpu.memory import Weights, pack
from plait.backends.cpu.target import Target
from plait.backends.tensor import Buffer, Tensor, coalesce
from plait.ir import F32, Array, Check, DType, Shape, Sources, dims, elements
from plait.support.host_memory import unload


@dataclass(frozen=True)
class KernelSpec:
    """A kernel and all that it is specialised on. Steps with equal routines share their code."""

    kernel: Callable[..., None]
    layouts: tuple[Layout, ...]
    settings: tuple[tuple[str, Hashable], ...]
    target: Target  # The schedule's, or the same with half the lanes.

    def trace(self) -> Traced:
        k = Kernel(self.target, self.layouts)
        self.kernel(k, *k.operands, **dict(self.settings))
        return k.traced(self.kernel.__name__)


@dataclass(frozen=True)
class KernelCall:
    routine: KernelSpec
    operands: tuple[Tensor, ...]  # The result comes first.
    # The operands from this position on are read only at the element that is being written.
    pointwise_from: int | None
    sources: Sources


@dataclass(frozen=True)
class Region:
    """The steps of a branch or of a loop's body, and what they need of the sizes if they run."""

    steps: range
    checks: tuple[Check, ...]
    repeats: bool


@dataclass
class Schedule:
    target: Target
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    steps: list[KernelCall] = field(default_factory=list)
    jumps: dict[int, int] = field(default_factory=dict)  # From a step to its target.
    regions: list[Region] = field(default_factory=list)  # Each is after those inside it.
    weights: Weights = field(default_factory=Weights)
    packed: dict[Hashable, Tensor] = field(default_factory=dict)  # Layers may share weights.
    excess: dict[Hashable, tuple[Tensor | None, int]] = field(default_factory=dict)
    sources: Sources = ()  # What the steps added from now on are attributed to.

    def new(self, dtype: DType, shape: Shape, order: Sequence[int] = ()) -> Tensor:
        return Tensor.dense(Buffer(dims.product(shape) * dtype.itemsize), dtype, shape, order)

    def new_constant(self, dtype: DType, shape: Shape) -> Tensor:
        """Copies into it are made at once, and cost a call nothing."""
        tensor = self.new(dtype, shape)
        (size,) = dims.known([tensor.buffer.size])
        tensor.buffer.data = self.weights.allocate(size)
        return tensor

    def constant(self, data: Array) -> Tensor:
        flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        return Tensor.dense(Buffer(flat.size, flat), data.dtype, data.shape)

    def add(
        self,
        kernel: Callable[..., None],
        *operands: Tensor,
        pointwise_from: int | None = None,
        target: Target | None = None,
        **settings: Hashable,
    ) -> None:
        if 0 in operands[0].shape:
            return
        layouts = tuple(map(_layout, operands))
        routine = KernelSpec(kernel, layouts, tuple(settings.items()), target or self.target)
        self.steps.append(KernelCall(routine, operands, pointwise_from, self.sources))

    def map(self, out: Tensor, operands: Sequence[Tensor], formula: Formula) -> None:
        """One loop in the order of the result's memory, with broadcast ranks aligned."""
        tensors = [x.broadcast(out.shape).transposed(out.order) for x in (out, *operands)]
        tensors = coalesce(tensors, 0, out.rank)
        if tensors[0].rank == 1:
            tensors = [x.split(0, 1, x.shape[0]) for x in tensors]
        target = self.suiting(*tensors)
        self.add(elementwise, *tensors, pointwise_from=1, target=target, formula=formula)

    def suiting(self, out: Tensor, *others: Tensor) -> Target:
        """The target for a kernel whose vectors run along the last axis of `out`."""
        width, are_floats = out.shape[-1], all(x.dtype == F32 for x in (out, *others))
        return (
            self.target.for_width(width) if isinstance(width, int) and are_floats else self.target
        )

    def copy(self, out: Tensor, x: Tensor) -> None:
        x = x.broadcast(out.shape)
        if x == out:
            return
        if (target := out.array()) is not None:
            source = x.array()
            assert source is not None
            pack(target, source)
            unload(source)
            return
        out, x = coalesce([t.transposed(out.order) for t in (out, x)], 0, out.rank)
        last = out.rank - 1
        adjacent = x.strides.index(1) if 1 in x.strides else last
        if adjacent != last and out.is_adjacent(last) and out.dtype.itemsize == 4:
            outer = [axis for axis in range(last) if axis != adjacent]
            sides = out.transposed([*outer, adjacent, last]), x.transposed([*outer, last, adjacent])
            self.add(transpose, *sides)
        else:
            self.map(out, [x], Formula())

    def copied(self, x: Tensor, order: Sequence[int] = ()) -> Tensor:
        static = x.array() is not None and not x.is_broadcast
        order = order or range(x.rank)
        if static:
            moved = self.new_constant(x.dtype, tuple(x.shape[axis] for axis in order))
            out = moved.transposed(np.argsort(order).tolist())
        else:
            out = self.new(x.dtype, x.shape, order)
        self.copy(out, x)
        return out

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        view = x.reshaped(shape) or self.copied(x).reshaped(shape)
        assert view
        return view

    def with_innermost(self, x: Tensor, *axes: int) -> Tensor:
        """x, or a copy, such that one of `axes` is adjacent in memory."""
        if any(x.strides[axis] == 1 for axis in axes) or all(x.shape[axis] == 1 for axis in axes):
            return x
        return self.copied(x, innermost(x.order, *axes))

    def framed(
        self, shape: Shape, before: Shape, after: Shape, fill: Tensor, order: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """A new tensor whose margins hold `fill`, and the part of it that is left to write."""
        sizes = tuple(b + n + a for b, n, a in zip(before, shape, after, strict=True))
        whole = inside = self.new(fill.dtype, sizes, order)
        for axis in whole.order:
            self.copy(inside.sliced(axis, 0, before[axis]), fill)
            self.copy(inside.sliced(axis, before[axis] + shape[axis], after[axis]), fill)
            inside = inside.sliced(axis, before[axis], shape[axis])
        return whole, inside


def innermost(order: Sequence[int], *axes: int) -> list[int]:
    """`order` with `axes` moved to its end."""
    return sorted(order, key=lambda axis: axis in axes)


def _layout(tensor: Tensor) -> Layout:
    """A type that the DSL lacks is moved as unsigned integers of its size."""
    dtype = tensor.dtype if elements.is_native(tensor.dtype) else elements.bits(tensor.dtype)
    return Layout(dtype, tensor.shape, tensor.strides)
