"""Gathers and scatters. Each index is checked before it is used.

A scatter's items are sets of updates that cannot meet, and each item applies its own in order. So
repeated indices give the same result on any number of threads.
"""

from __future__ import annotations

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.backends.cpu.kernels.elementwise import LOWERINGS
from plait.ir import I64, Dim, Op, dims
from plait.ops import IndexOutOfRange

# An item covers about this many elements.
_BLOCK = 2048
# An item of a scatter of single elements owns this many columns, which span whole cache lines.
_STRIP = 64


def position(k: Kernel, index: Expr, size: Dim) -> Expr:
    """An index from data, checked, and counted from the start."""
    index = index.astype(I64)
    with k.when((index < -size) | (index >= size)):
        k.fail(IndexOutOfRange, index, size)
    return k.select(index < 0, index + size, index)


def _addressed(k: Kernel, x: View, indices: View) -> View:
    """What remains of x when a row of indices fixes its leading axes."""
    for axis in range(*dims.known(indices.shape)):
        x = x.at(position(k, indices[axis], x.shape[0]))
    return x


def _updated(k: Kernel, combine: Op | None, old: Expr, update: Expr) -> Expr:
    """LLVM drops the load of an old value that is only replaced."""
    return LOWERINGS[type(combine)](k, old, update) if combine else update


def _write_row(
    k: Kernel, out: View, x: View, start: Index, stop: Index, combine: Op | None = None
) -> None:
    if out.shape == (1,):
        out[0] = _updated(k, combine, out[0], x[0])
        return
    for j, count in k.vectors(start, stop):
        old = out.vector(j, count=count)
        out.store(j, value=_updated(k, combine, old, x.vector(j, count=count)), count=count)


def gather(k: Kernel, out: View, x: View, indices: View) -> None:
    """out[..., i, :] = x[..., *indices[..., i, :], :]."""
    *outer, picks, width = out.shape
    per_item = dims.maximum(_BLOCK // (width + k.lanes), 1)
    cycles = dims.minimum(per_item, picks) * (width + 8) // 2 + 8
    blocks = dims.ceil_div(picks, per_item)
    for *index, block in k.work(*outer, blocks, cycles=cycles, touches=(out, out, indices)):
        for i in k.range(*k.block(block, per_item, picks)):
            row = _addressed(k, x.at(*index), indices.at(*index, i))
            _write_row(k, out.at(*index, i), row, 0, width)


def gather_elements(k: Kernel, out: View, indices: View, x: View) -> None:
    """out[..., i, j] = x[..., indices[..., i, j], j]."""
    *outer, picks, width = out.shape
    per_item = dims.maximum(_BLOCK // (width + 1), 1)
    cycles = dims.minimum(per_item, picks) * width * 3 + 8
    blocks = dims.ceil_div(picks, per_item)
    for *index, block in k.work(*outer, blocks, cycles=cycles, touches=(out, out, indices)):
        for i in k.range(*k.block(block, per_item, picks)):
            for j in k.range(width):
                place = position(k, indices[*index, i, j], x.shape[-2])
                out[*index, i, j] = x[*index, place, j]


def scatter(k: Kernel, out: View, indices: View, updates: View, *, combine: Op | None) -> None:
    """out[..., *indices[i, :], :] takes updates[..., i, :]."""
    *outer, picks, width = updates.shape
    cycles = picks * (dims.minimum(width, _BLOCK) + 8) // 2 + 8
    for *index, block in k.work(*outer, dims.ceil_div(width, _BLOCK), cycles=cycles):
        for i in k.range(picks):
            row = _addressed(k, out.at(*index), indices.at(i))
            _write_row(k, row, updates.at(*index, i), *k.block(block, _BLOCK, width), combine)


def scatter_elements(
    k: Kernel, out: View, indices: View, updates: View, *, combine: Op | None
) -> None:
    """out[..., indices[..., i, j], j] takes updates[..., i, j]."""
    *outer, picks, width = indices.shape
    cycles = picks * dims.minimum(width, _STRIP) * 3 + 8
    for *index, block in k.work(*outer, dims.ceil_div(width, _STRIP), cycles=cycles):
        for i in k.range(picks):
            for j in k.range(*k.block(block, _STRIP, width)):
                place = out.at(*index, position(k, indices[*index, i, j], out.shape[-2]))
                place[j] = _updated(k, combine, place[j], updates[*index, i, j])
