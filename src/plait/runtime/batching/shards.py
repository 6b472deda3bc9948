"""Runs a batch as shards, which read slices of the inputs and write slices of the results."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.backends.accelerator import Resident
from plait.backends.protocol import THREADS
from plait.ir import BOX, Array, Batching, DType, Sizes, TensorType, dims
from plait.runtime.batching.shard_sizes import Cut
from plait.runtime.inputs import format_shape
from plait.runtime.interface import Interface, Shapes, with_size
from plait.runtime.sizes import Symbols
from plait.runtime.task_group import Independent, TaskGroup
from plait.support.call_context import CallContext
from plait.support.errors import InputError
from plait.support.limits import require_memory

# Runs the model once. It may write results into the arrays that it is given for them.
ShardCall: TypeAlias = Callable[
    [Sequence[Any], Symbols, CallContext, Sequence[Array | None]], list[Any]
]
Allocate: TypeAlias = Callable[[tuple[int, ...], DType], Any]

TENSORS = np.ndarray, Resident


class Shards:
    """One way to cut the calls of one signature."""

    def __init__(
        self, interface: Interface, shapes: Shapes, rows: int, cut: Cut, threads: int
    ) -> None:
        assert isinstance(interface.batching, Batching)
        self.interface, self.batching = interface, interface.batching
        self.rows, self.cut = rows, cut
        self.count = max(-(-rows // cut.size), 1)
        self._symbols = {
            size: interface.symbols(shapes, self.batching.fixed or size)
            | {THREADS: threads // cut.lanes or 1}
            for size in (self._size(0), self._size(self.count - 1))
        }
        # Of the whole results that can be allocated before any shard has run.
        self.shapes = list(map(self._known_shape, interface.result_types, self.batching.outputs))
        known = zip(self.shapes, interface.result_types, strict=True)
        total = sum(math.prod(shape) * type_.dtype.itemsize for shape, type_ in known if shape)
        require_memory(total, f"the results for {rows:,} rows")

    def run(
        self,
        call: ShardCall,
        inputs: Sequence[Any],
        context: CallContext,
        allocate: Allocate = np.empty,
    ) -> list[Any]:
        results = _Results(self, allocate)

        def run_shard(number: int, context: CallContext) -> None:
            span, size = self._span(number), self._size(number)
            places = results.places(span) if len(span) == size else ()
            results.take(span, size, places, call(*self.shard(inputs, number), context, places))

        if not self.rows and all(self.shapes):
            return results.wholes
        if self.cut.lanes > 1:
            TaskGroup(Independent(range(self.count)), self.cut.lanes - 1, context).lead(run_shard)
        else:
            for number in range(self.count):
                run_shard(number, context)
        return results.wholes

    def shard(self, inputs: Sequence[Any], number: int) -> tuple[list[Any], Symbols]:
        span, size = self._span(number), self._size(number)
        return [
            x if axis is None else _padded(_rows(x, axis, span), axis, size)
            for x, axis in zip(inputs, self.batching.inputs, strict=True)
        ], self._symbols[size].copy()

    def unlike_shards(self) -> Sequence[int]:
        """One of each size."""
        return [0, self.count - 1][: len(self._symbols)]

    def _known_shape(self, type_: TensorType, axis: int | None) -> tuple[int, ...] | None:
        """Backends write its slices unchecked, so `batch_axes` is not taken on trust here."""
        if axis is None or type_ == BOX:
            return None
        wholes = set()
        for size, symbols in self._symbols.items():
            if not all(dims.symbols(each) <= symbols.keys() for each in type_.shape):
                return None
            shape = Sizes(symbols).shape(type_.shape)
            fits = shape[axis] == (self.batching.fixed or size)
            wholes.add(with_size(shape, axis, self.rows) if fits else None)
        return wholes.pop() if len(wholes) == 1 else None

    def _span(self, number: int) -> range:
        return range(self.rows)[number * self.cut.size :][: self.cut.size]

    def _size(self, number: int) -> int:
        fixed, rows = self.batching.fixed, len(self._span(number))
        return max(-(-rows // fixed), 1) * fixed if fixed else self.cut.padded(rows)


class _Results:
    """Those of one call."""

    def __init__(self, shards: Shards, allocate: Allocate) -> None:
        self._shards, self._axes, self._allocate = shards, shards.batching.outputs, allocate
        self._allocating = threading.Lock()
        self.wholes: list[Any] = [
            shape and allocate(shape, type_.dtype)
            for shape, type_ in zip(shards.shapes, shards.interface.result_types, strict=True)
        ]

    def places(self, span: range) -> list[Array | None]:
        """The slices that a backend can write in place."""
        known = zip(self._shards.shapes, self.wholes, self._axes, strict=True)
        parts = (shape and _rows(whole, axis or 0, span) for shape, whole, axis in known)
        return [x if isinstance(x, np.ndarray) and x.flags.c_contiguous else None for x in parts]

    def take(
        self, span: range, size: int, places: Sequence[Array | None], results: Sequence[Any]
    ) -> None:
        """`size` counts the shard's padding too, which is dropped."""
        for position, (axis, result) in enumerate(zip(self._axes, results, strict=True)):
            if axis is None:
                if span.start == 0:
                    self.wholes[position] = result
            elif not (places and result is places[position]):
                whole = self._whole(position, axis, size, result)
                _rows(whole, axis, span)[...] = _rows(result, axis, range(len(span)))

    def _whole(self, position: int, axis: int, size: int, part: Any) -> Array:
        shape = part.shape if isinstance(part, TENSORS) else ()
        name, rows = self._shards.interface.outputs[position].name, self._shards.rows
        if shape[axis : axis + 1] != (size,):
            found = f"the shape {format_shape(shape)}, whose axis {axis} is not the batch"
            raise InputError(f"output {name!r}: a shard of {size} rows gives {found}")
        with self._allocating:
            if self.wholes[position] is None:
                whole_shape = with_size(shape, axis, rows) or ()
                require_memory(math.prod(whole_shape) * part.dtype.itemsize, f"output {name!r}")
                self.wholes[position] = self._allocate(whole_shape, part.dtype)
        whole: Array = self.wholes[position]
        if whole.shape != with_size(shape, axis, rows):
            other = with_size(whole.shape, axis, size) or ()
            both = f"{format_shape(shape)} and {format_shape(other)}"
            raise InputError(f"output {name!r}: shards give {both}, which cannot be stacked")
        return whole


def _rows(array: Any, axis: int, span: range) -> Any:
    return array[(slice(None),) * axis + (slice(span.start, span.stop),)]


def _padded(array: Array | Resident, axis: int, size: int) -> Array | Resident:
    """Its last row is repeated, since the model may refuse other numbers."""
    rows, shape = array.shape[axis], with_size(array.shape, axis, size) or ()
    if rows == size:
        return array
    if not rows:
        return np.zeros(shape, array.dtype)
    padded = array.beside(shape) if isinstance(array, Resident) else np.empty(shape, array.dtype)
    _rows(padded, axis, range(rows))[...] = array
    _rows(padded, axis, range(rows, size))[...] = _rows(array, axis, range(rows - 1, rows))
    return padded
