"""Depthwise convolution and pooling: windows over images whose channels are adjacent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from plait import ops
from plait.backends.cpu.dsl import Expr, Index, Kernel, View, packed
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import Epilogue, instruction_count
from plait.ir import F32, I32, Dim, dims
from plait.ops import Sweep
from plait.ops.reduce import lowest

# A wider window is a loop, so that the code does not grow with it.
_MOST_UNROLLED = 64

# Its offset, which results read it with which tap, and whether it may be padding.
Column: TypeAlias = tuple[Index, Sequence[tuple[int, Index]], bool]


def sliding_window(
    k: Kernel, out: View, x: View, *rest: View, formula: Formula, op: ops.Windowed
) -> None:
    """Images are [*batch, y, x, channel]. A convolution's first operand is [y, x, channel].

    Padding is skipped, not multiplied, so the filters must be finite. Only a convolution of bytes
    has padding that counts, and its second operand says what that holds.
    """
    filters, operands = (rest[0], rest[1:]) if isinstance(op, ops.Conv) else (None, rest)
    dtype = filters.dtype if filters else x.dtype if isinstance(op, ops.MaxPool) else F32
    identity = k.splat(lowest(dtype) if isinstance(op, ops.MaxPool) else 0, dtype)
    fill, fma = identity, packed.short_fma if dtype == I32 else k.fma
    if dtype == I32:
        fill, operands = k.splat(operands[0][0].astype(I32)), operands[1:]
    down, across = op.window
    is_wide = across.size > _MOST_UNROLLED
    *batch, out_height, out_width, channels = out.shape
    *_, height, width, _ = x.shape
    combine = k.maximum if isinstance(op, ops.MaxPool) else Expr.__add__
    cycles = (
        out_width
        * dims.ceil_div(channels, k.lanes)
        * (4 + down.size * across.size + instruction_count(formula))
    )
    flops = down.size * across.size * (2 if filters else 1) + len(formula.terms), *out.shape

    for *image, y in k.work(*batch, out_height, cycles=cycles, flops=flops):
        top = k.lift(y) * down.stride - down.before
        rows = _taps_inside(k, down, top, height)
        finish = Epilogue(formula, out, operands).at(*image, y)
        for first, run in k.runs(0, out_width, _run_lengths(out_width, across)):
            left = k.lift(first) * across.stride - across.before
            for channel, count in k.vectors(channels):
                initial = k.variable(identity)
                if filters and dtype == I32:
                    for start, stop in (0, rows[0]), (rows[1], down.size):
                        for tap_y in k.range(start, stop):
                            for t in k.range(across.size) if is_wide else range(across.size):
                                weight = filters.vector(tap_y, t, channel, count=count)
                                initial.value = fma(fill, weight, initial.value)
                acc = k.tile(run, 1, initial.value)
                for tap_y in k.range(*rows):
                    line = x.at(*image, top + tap_y * down.dilation).starting(left, channel)
                    taps = range(across.size if filters and not is_wide else 0)
                    weights = [
                        filters.vector(tap_y, t, channel, count=count) for t in taps if filters
                    ]
                    columns = (
                        _looped_columns(k, across, left, width, padding_counts=dtype == I32)
                        if is_wide
                        else _columns(across, run)
                    )
                    for column, readers, at_edge in columns:
                        inside = (left + column >= 0) & (left + column < width) if at_edge else True
                        pixel = k.variable(fill)
                        for present in k.branch(inside):
                            if present:
                                pixel.value = line.vector(column, 0, count=count).astype(dtype)
                        for i, tap in readers:
                            so_far = acc[i, 0]
                            if filters:
                                weight = (
                                    weights[tap]
                                    if isinstance(tap, int) and weights
                                    else filters.vector(tap_y, tap, channel, count=count)
                                )
                                acc[i, 0] = fma(pixel.value, weight, so_far)
                            else:
                                acc[i, 0] = combine(pixel.value, so_far)
                for i in range(run):
                    result = acc[i, 0]
                    if isinstance(op, ops.AveragePool):
                        begin, end = _taps_inside(k, across, left + i * across.stride, width)
                        result /= ((end - begin) * (rows[1] - rows[0])).astype(F32)
                    finish.starting(first, channel)(i, 0, value=result, count=count)


def _taps_inside(k: Kernel, sweep: Sweep, start: Expr, extent: Dim) -> tuple[Expr, Expr]:
    """The range of taps that fall inside the image when the window begins at `start`."""

    def taps_before(position: Index) -> Expr:
        taps = (k.maximum(position - start, 0) + sweep.dilation - 1) // sweep.dilation
        return k.minimum(taps, sweep.size)

    return taps_before(0), taps_before(extent)


def _run_lengths(width: Dim, sweep: Sweep) -> list[int]:
    """How many neighbouring results to compute at once, which lets them share their loads."""
    longest = max(min(8, _MOST_UNROLLED // sweep.size), 1)
    if not isinstance(width, int):
        return sorted({longest, 1}, reverse=True)
    length = -(-width // -(-width // longest))
    return [length, width % length] if width % length else [length]


def _looped_columns(
    k: Kernel, sweep: Sweep, left: Expr, width: Dim, padding_counts: bool
) -> Iterator[Column]:
    """The columns under one window."""
    start, stop = (0, sweep.size) if padding_counts else _taps_inside(k, sweep, left, width)
    for tap in k.range(start, stop):
        yield tap * sweep.dilation, [(0, tap)], padding_counts


def _columns(sweep: Sweep, run: int) -> Iterator[Column]:
    """The columns under a run of windows."""
    readers = defaultdict(list)
    for i in range(run):
        for tap in range(sweep.size):
            readers[i * sweep.stride + tap * sweep.dilation].append((i, tap))
    last = max(readers)
    for column in sorted(readers):
        inside = dims.at_most(sweep.before, column) and dims.at_most(sweep.after, last - column)
        yield column, readers[column], not inside
