"""Weighted look-ups along some axes: resizing, and sampling at points."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from plait.backends.cpu.dsl import Count, Expr, Index, Kernel, View
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import Epilogue, instruction_count
from plait.ir import I64, Dim, dims

# Up to this many taps along an axis are unrolled.
_UNROLLED = 4
# An item covers about this many elements.
_BLOCK = 4096


@dataclass(frozen=True)
class _Axis:
    """The tables of one resampled axis."""

    k: Kernel
    indices: View
    weights: View | None
    extent: Dim

    @property
    def tap_count(self) -> Dim:
        return self.indices.shape[1]

    def taps(self, position: Index) -> Iterator[tuple[Index, list[Expr]]]:
        """Each tap's index, and its weight if it has one."""
        k, count = self.k, self.tap_count
        for tap in (
            range(count) if isinstance(count, int) and count <= _UNROLLED else k.range(count)
        ):
            index = k.maximum(
                k.minimum(self.indices[position, tap].astype(I64), self.extent - 1), 0
            )
            yield index, [self.weights[position, tap]] if self.weights else []


def _tables(
    k: Kernel, x: View, rest: Sequence[View], axes: Sequence[int], weighted: bool
) -> tuple[dict[int, _Axis], Sequence[View]]:
    """Split a kernel's further operands into its tables and the epilogue's operands."""
    n = len(axes)
    tables = {
        axis: _Axis(k, rest[i], rest[n + i] if weighted else None, x.shape[axis])
        for i, axis in enumerate(axes)
    }
    return tables, rest[n * (1 + weighted) :]


def _sources(
    x: View, tables: Mapping[int, _Axis], place: Sequence[Index], axis: int = 0
) -> Iterator[tuple[View, list[Expr]]]:
    """The lines of x that make up the result's line at `place`, each with its weights."""
    if axis == len(place):
        yield x, []
        return
    for index, own in tables[axis].taps(place[axis]) if axis in tables else [(place[axis], [])]:
        for line, others in _sources(x.at(index), tables, place, axis + 1):
            yield line, own + others


def _plus(k: Kernel, total: Expr, value: Expr, weights: Sequence[Expr]) -> Expr:
    if not weights:
        return value
    weight = reduce(Expr.__mul__, weights).spread(value.lanes)
    return k.select(weight != 0, k.fma(value, weight, total), total)


def _blended(
    k: Kernel, x: View, tables: Mapping[int, _Axis], place: Sequence[Index], length: Dim
) -> Iterator[tuple[Index, Count, Expr]]:
    """A loop over the vectors of the line at `place`. A few sources are found once for them all."""
    taps = dims.product(table.tap_count for axis, table in tables.items() if axis < len(place))
    are_few = isinstance(taps, int) and 0 < taps <= _UNROLLED
    found = [(line.opaque(), w) for line, w in _sources(x, tables, place)] if are_few else []
    for j, count in k.vectors(length):
        total = k.variable(k.splat(0, x.dtype))
        for line, weights in found or _sources(x, tables, place):
            total.value = _plus(k, total.value, line.vector(j, count=count), weights)
        yield j, count, total.value


def resample_pixels(
    k: Kernel,
    out: View,
    x: View,
    *rest: View,
    formula: Formula,
    axes: tuple[int, ...],
    weighted: bool,
) -> None:
    """The last axis is not resampled, so each tap is a run of whole vectors."""
    tables, operands = _tables(k, x, rest, axes, weighted)
    *outer, width, channels = out.shape
    taps = dims.product(table.tap_count for table in tables.values())
    run = dims.maximum(_BLOCK // (channels + k.lanes), 1)
    each = dims.ceil_div(channels, k.lanes) * (4 + 2 * taps + instruction_count(formula))
    for *row, block in k.work(*outer, dims.ceil_div(width, run), cycles=run * each):
        for column in k.range(*k.block(block, run, width)):
            finish = Epilogue(formula, out, operands).at(*row, column).opaque()
            for j, count, vector in _blended(k, x, tables, [*row, column], channels):
                finish(j, value=vector, count=count)


def resample_planes(
    k: Kernel,
    out: View,
    x: View,
    *rest: View,
    formula: Formula,
    axes: tuple[int, ...],
    weighted: bool,
) -> None:
    """The last axis is resampled: blend whole rows first, and then pick from the one they make."""
    tables, operands = _tables(k, x, rest, axes, weighted)
    *outer, width = out.shape
    across = tables[len(outer)]
    blended, picked = k.scratch(across.extent), k.scratch(width)
    for row in k.work(*outer, cycles=across.extent // 2 + width * (1 + 3 * across.tap_count)):
        for j, count, vector in _blended(k, x, tables, row, across.extent):
            blended.store(j, value=vector, count=count)
        for column in k.range(width):
            total = k.variable(k.lift(0, x.dtype))
            for index, weights in across.taps(column):
                total.value = _plus(k, total.value, blended[index], weights)
            picked[column] = total.value
        finish = Epilogue(formula, out, operands).at(*row)
        for j, count in k.vectors(width):
            finish(j, value=picked.vector(j, count=count), count=count)
