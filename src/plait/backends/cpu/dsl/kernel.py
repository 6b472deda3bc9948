"""A kernel: a function over a range of work items, specialised on all that the model fixes.

Kernels use symbolic dimensions as freely as numbers. Each one that the code reads becomes a word
in the kernel's arguments, which Python fills once per input signature.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from plait.backends.cpu.dsl.emitter import Code, TraceError
from plait.backends.cpu.dsl.expr import Expr, Index, Operand
from plait.backends.cpu.dsl.function import Function
from plait.backends.cpu.dsl.view import Count, View
from plait.backends.cpu.target import Target
from plait.backends.protocol import THREADS
from plait.ir import F32, I64, Dim, DType, Poly, Shape, Sizes, dims

LINE = 64


class Outcome(IntEnum):
    """What a kernel returns."""

    DONE = 0
    FAULT = 1
    JUMP = 2


class Layout(NamedTuple):
    dtype: DType
    shape: Shape
    strides: Shape

    def footprint(self, sizes: Sizes) -> int:
        """The bytes of its distinct elements. Windows overlap, and broadcasts repeat."""
        axes = [(sizes(n), abs(sizes(step))) for n, step in zip(*self[1:], strict=True)]
        span = 1 + sum((n - 1) * step for n, step in axes)
        return self.dtype.itemsize * max(min(math.prod(n for n, step in axes if step), span), 0)


@dataclass(frozen=True)
class Traced:
    """A kernel's code, and what a caller must supply.

    It is called with (arguments, bases, begin, end, scratch). The arguments are an index into
    `bases` and a byte offset for each operand, then the values of `dims`. It returns an `Outcome`.
    On a fault, it leaves the two arguments for `fault` at the start of `scratch`.
    """

    code: Code
    dims: Shape
    items: Dim
    item_cycles: Dim
    scratch_bytes: Dim
    fault: Callable[[int, int], Exception] | None
    name: str
    flops: Shape  # As factors.
    touched: tuple[Layout, ...]


class Tile:
    """A small matrix of vectors that lives in registers."""

    def __init__(self, k: Kernel, rows: int, vectors: int, initial: Expr) -> None:
        self.rows = rows
        self.vectors = vectors
        self._slots = {cell: k.variable(initial) for cell in self.cells()}

    def cells(self) -> list[tuple[int, int]]:
        return [(i, j) for i in range(self.rows) for j in range(self.vectors)]

    def row(self, i: int) -> list[Expr]:
        return [self[i, j] for j in range(self.vectors)]

    def load(self, matrix: View) -> None:
        for i, j in self.cells():
            self[i, j] = matrix.vector(i, j * matrix.f.lanes)

    def store(self, matrix: View) -> None:
        for i, j in self.cells():
            matrix.store(i, j * matrix.f.lanes, value=self[i, j])

    def moved_to(self, matrix: View) -> Tile:
        """For sums that are added to too seldom to earn their registers."""
        self.store(matrix)
        return _StoredTile(matrix, self.rows, self.vectors)

    def __getitem__(self, cell: tuple[int, int]) -> Expr:
        return self._slots[cell].value

    def __setitem__(self, cell: tuple[int, int], value: Expr) -> None:
        self._slots[cell].value = value


class _StoredTile(Tile):
    def __init__(self, matrix: View, rows: int, vectors: int) -> None:
        self._matrix, self.rows, self.vectors = matrix, rows, vectors

    def __getitem__(self, cell: tuple[int, int]) -> Expr:
        return self._matrix.vector(cell[0], cell[1] * self._matrix.f.lanes)

    def __setitem__(self, cell: tuple[int, int], value: Expr) -> None:
        self._matrix.store(cell[0], cell[1] * self._matrix.f.lanes, value=value)


class Kernel(Function):
    def __init__(self, target: Target, layouts: Sequence[Layout]) -> None:
        super().__init__(target, parameters=5)
        self.threads = dims.symbol(THREADS)
        self._arguments, bases, self._begin, self._end, self._scratch = self.parameters
        self._dims: dict[Poly, Expr] = {}
        self._work: tuple[Dim, Dim] | None = None
        self._flops: Shape = (0,)
        self._touched = tuple(layouts)
        self._scratch_bytes: Dim = LINE
        self._fault: Callable[[int, int], Exception] | None = None
        arguments, addresses = View.words(self._arguments), View.words(bases)
        self.operands = [
            self._view(addresses[arguments[2 * i]] + arguments[2 * i + 1], layout)
            for i, layout in enumerate(layouts)
        ]

    def traced(self, name: str = "") -> Traced:
        if self._work is None:
            raise TraceError("a kernel must loop over `work`")
        code = self.finish()
        needs = *self._work, self._scratch_bytes, self._fault
        return Traced(code, tuple(self._dims), *needs, name, self._flops, self._touched)

    def _view(self, address: Expr, layout: Layout) -> View:
        return View(self, self.emitter.define(f"inttoptr {address} to ptr"), *layout)

    def dim(self, dim: Poly) -> Expr:
        if dim not in self._dims:
            define, word = self.emitter.define, 2 * len(self.operands) + len(self._dims)
            table = define(f"inttoptr {self._arguments} to ptr", in_entry=True)
            slot = define(f"getelementptr i64, ptr {table}, i64 {word}", in_entry=True)
            self._dims[dim] = Expr(self, define(f"load i64, ptr {slot}", in_entry=True), I64)
            self._dims[dim].scope = self.emitter.scopes[0]
        return self._dims[dim]

    def work(
        self, *extents: Dim, cycles: Dim, flops: Shape = (0,), touches: Sequence[View] = ()
    ) -> Iterator[list[Index]]:
        """This call's share of a grid of independent items, each of which takes about `cycles`.

        The rest is for `profile`: factors of the whole grid's arithmetic, and views as large as
        the memory that it reads and writes, if its operands are not.
        """
        if self._work is not None:
            raise TraceError("a kernel has one loop over `work`")
        self._work, self._flops = (dims.product(extents), cycles), flops
        self._touched = tuple(Layout(x.dtype, x.shape, x.strides) for x in touches) or self._touched
        for item in self.range(self._begin, self._end):
            yield self.unravel(item, extents)

    def scratch(self, *shape: Dim, dtype: DType = F32) -> View:
        """Elements that are this thread's own until the kernel returns. Nothing clears them."""
        strides = tuple(dims.product(shape[i + 1 :]) for i in range(len(shape)))
        view = self._view(self._scratch + self._scratch_bytes, Layout(dtype, shape, strides))
        self._scratch_bytes += dims.round_up(dims.product(shape) * dtype.itemsize, LINE)
        return view

    def fail(self, fault: Callable[[int, int], Exception], a: Index, b: Index) -> None:
        """Stop the whole call, which then raises `fault(a, b)`."""
        self._fault = fault
        details = View.words(self._scratch)
        details[0], details[1] = a, b
        self.leave(Outcome.FAULT)

    def jump(self) -> None:
        """Go on at the step's target, and not at the next step."""
        self.leave(Outcome.JUMP)

    def splat(self, value: Operand, dtype: DType = F32) -> Expr:
        return (value if isinstance(value, Expr) else self.lift(value, dtype)).spread(self.lanes)

    def tile(self, rows: int, vectors: int, initial: Operand = 0, dtype: DType = F32) -> Tile:
        return Tile(self, rows, vectors, self.splat(initial, dtype))

    def unravel(self, flat: Index, shape: Sequence[Dim]) -> list[Index]:
        index: list[Index] = []
        for axis, extent in reversed(list(enumerate(shape))):
            outermost = all(size == 1 for size in shape[:axis])
            index.append(0 if extent == 1 else flat if outermost else flat % extent)
            flat = flat if outermost else flat // extent
        return index[::-1]

    def block(self, number: Index, size: Dim, extent: Dim) -> tuple[Index, Index]:
        """The start and the end of one of the blocks that `extent` is cut into."""
        if dims.at_most(extent, size):
            return 0, extent
        return number * size, self.minimum((number + 1) * size, extent)

    def indices(self, shape: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
        """Nested loops."""
        if not shape:
            yield ()
            return
        for first in self.range(shape[0]):
            for rest in self.indices(shape[1:]):
                yield first, *rest

    def runs(
        self, start: Index, stop: Index, lengths: Sequence[int]
    ) -> Iterator[tuple[Index, int]]:
        """Cover a range with as many runs of each length as fit, tracing the body for each."""
        for length in lengths:
            end = stop if length == 1 else stop - (stop - start) % length
            for position in self.range(start, end, length):
                yield position, length
            start = end

    def vectors(self, start: Index, stop: Index | None = None) -> Iterator[tuple[Index, Count]]:
        """Cover a range with whole vectors, and then with a part of one."""
        first, end = (0, start) if stop is None else (start, stop)
        rest = (end - first) % self.lanes
        for position in self.range(first, end - rest, self.lanes):
            yield position, None
        for any_left in self.branch(rest > 0 if isinstance(rest, int) else self.lift(rest) > 0):
            if any_left:
                yield end - rest, rest

    def sweep(self, shape: Shape) -> Iterator[tuple[tuple[Index, ...], Count]]:
        """Cover an array with vectors along its last axis."""
        for outer in self.indices(shape[:-1]):
            for position, count in self.vectors(shape[-1]):
                yield (*outer, position), count

    def padded(self, vector: Expr, count: Count, fill: float) -> Expr:
        """A vector with `fill` in the lanes past `count`."""
        return vector if count is None else self.select(self.first_lanes(count), vector, fill)
