"""The shape fixer's result, and the means to build it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plait.backends.cuda.kernels import terms
from plait.backends.cuda.kernels.source import write
from plait.backends.cuda.kernels.space import Space
from plait.backends.cuda.kernels.terms import Index, Load, Store
from plait.backends.cuda.steps import GpuCommand, LibraryCall, TritonLaunch
from plait.backends.tensor import Buffer, Tensor
from plait.ir import I64, Array, DType, Shape, Sources, dims


@dataclass
class Schedule:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    steps: list[GpuCommand] = field(default_factory=list)
    # For each kernel that checks indices, two numbers for each of them.
    faults: dict[Buffer, Sequence[Index]] = field(default_factory=dict)
    sources: Sources = ()  # What the steps added from now on are attributed to.

    def new(self, dtype: DType, shape: Shape, order: Sequence[int] = ()) -> Tensor:
        return Tensor.dense(Buffer(dims.product(shape) * dtype.itemsize), dtype, shape, order)

    def constant(self, data: Array) -> Tensor:
        flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        return Tensor.dense(Buffer(flat.size, flat), data.dtype, data.shape)

    def add(self, step: GpuCommand) -> None:
        step.sources = self.sources
        self.steps.append(step)

    def call(
        self, name: str, function: Callable[..., Any], reads: list[Tensor], out: Tensor, **rest: Any
    ) -> None:
        self.add(LibraryCall(function, name=name, reads=reads, writes=[out], **rest))

    def launch(self, name: str, stores: Sequence[Store], reduced: Collection[int] = ()) -> None:
        every = list(terms.all_terms(store.term for store in stores))
        loads = [term.tensor for term in every if isinstance(term, Load)]
        tensors = [term.tensor for term in every if isinstance(term, terms.Addressed)]
        results = [store.tensor for store in stores]
        # A reduction reads more than it writes.
        leader = (largest(loads) if reduced else None) or results[0]
        space = Space.of(leader, results + tensors, reduced)
        source, faults = write(space, stores), []
        if source.checks:
            faults.append(self.new(I64, (2 * len(source.checks),)))
            self.faults[faults[0].buffer] = source.checks
        flops = sum(isinstance(term, terms.Apply) for term in every), *leader.shape
        writes = [_rows(store, reduced) for store in stores]
        self.add(
            TritonLaunch(space, source, faults, name=name, reads=loads, writes=writes, flops=flops)
        )

    def copied(self, x: Tensor, dtype: DType | None = None) -> Tensor:
        """Row-major. A constant is copied now, and costs a call nothing."""
        dtype = x.dtype if dtype is None else dtype
        if (data := x.array()) is not None and not x.is_broadcast:
            return self.constant(np.array(data, dtype, order="C"))
        self.copy(out := self.new(dtype, x.shape), x)
        return out

    def copy(self, out: Tensor, x: Tensor) -> None:
        self.launch("copy", [Store(out, Load(x.dtype, x))])

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        view = x.reshaped(shape) or self.copied(x).reshaped(shape)
        assert view
        return view

    def dense(self, x: Tensor) -> Tensor:
        """x or a copy: row-major, and at the start of its buffer, which is aligned."""
        return x if x.is_row_major and x.offset == 0 else self.copied(x)

    def forwards(self, x: Tensor) -> Tensor:
        """x or a copy, without the negative strides that PyTorch lacks."""
        return x if runs_forwards(x) else self.copied(x)


def runs_forwards(x: Tensor) -> bool:
    return x.is_row_major or all(dims.at_most(0, stride) for stride in x.strides)


def largest(tensors: Sequence[Tensor]) -> Tensor | None:
    """The one whose order in memory matters most."""

    def weight(x: Tensor) -> tuple[int, bool]:
        spanned = (size for size, stride in x.axes if stride != 0)
        return dims.typical(dims.product(spanned)), x.buffer.data is None

    return max(tensors, key=weight, default=None)


def _rows(store: Store, reduced: Collection[int]) -> Tensor:
    x = store.tensor
    shape = tuple(1 if axis in reduced else n for axis, n in enumerate(x.shape))
    return replace(x, shape=shape) if store.is_per_row else x
