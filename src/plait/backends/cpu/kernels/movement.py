"""Kernels that move or number elements without computing on them."""

from __future__ import annotations

from plait.backends.cpu.dsl import Index, Kernel, View
from plait.ir import I64, Shape, dims

# An item covers about this many elements.
_BLOCK = 2048


def transpose_square(
    k: Kernel, out: View, x: View, rows: Index, columns: Index, whole: bool = False
) -> None:
    """out[j, i] = x[i, j] for the first `rows` and `columns` of x, up to a vector's length each.

    With `whole`, out has room for whole vectors, and gets them.
    """
    last = rows - 1
    # Rows that do not exist repeat the last one, which costs no branch.
    square = [x.vector(k.minimum(last, i), 0, count=columns) for i in range(k.lanes)]
    for j, column in enumerate(k.transposed(square)):
        with k.when(k.lift(columns) > j):
            out.store(j, 0, value=column, count=None if whole else rows)


def transpose(k: Kernel, out: View, x: View) -> None:
    """out[..., j, i] = x[..., i, j], where both are adjacent along their last axes."""
    *outer, height, width = x.shape
    lanes = k.lanes
    for *index, strip in k.work(*outer, dims.ceil_div(height, lanes), cycles=8 * width):
        i = strip * lanes
        rows = lanes if height % lanes == 0 else k.minimum(height - i, lanes)
        for j, count in k.vectors(width):
            source, target = x.at(*index).starting(i, j), out.at(*index).starting(j, i)
            transpose_square(k, target, source, rows, lanes if count is None else count)


def iota(k: Kernel, out: View) -> None:
    (length,) = out.shape
    for (block,) in k.work(dims.ceil_div(length, _BLOCK), cycles=_BLOCK // 4):
        for i, count in k.vectors(*k.block(block, _BLOCK, length)):
            out.store(i, value=k.lane_numbers(I64) + i, count=count)


def extents(k: Kernel, out: View, *, elements: Shape) -> None:
    for _ in k.work(1, cycles=len(elements)):
        for i, element in enumerate(elements):
            out[i] = k.lift(element).astype(out.dtype)
