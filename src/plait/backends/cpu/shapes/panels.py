"""A step of the product kernel: its tile, its A seen as words, and its B packed into panels."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.product import product
from plait.backends.cpu.kernels.tiling import choose_tiling
from plait.backends.cpu.shapes.schedule import Schedule
from plait.backends.tensor import Tensor, coalesce
from plait.ir import F32, I32, dims


def add_product(
    s: Schedule, formula: Formula, tensors: Sequence[Tensor], a: Tensor, b: Tensor, batch_rank: int
) -> None:
    """`tensors` are [*batch, *rows, n], `a` is [*batch, *rows, *depth], `b` [*batch, *depth, n]."""
    depth_start = tensors[0].rank - 1
    (a,) = coalesce([a], depth_start, a.rank)
    a, run = (a, 0) if a.dtype == F32 else _as_words(a, depth_start)
    out, a, *operands = coalesce([tensors[0], a, *tensors[1:]], batch_rank, depth_start)
    # Rows that are not a fixed distance apart each take a general register.
    evenly_spaced = out.rank == batch_rank + 2 and isinstance(a.strides[batch_rank], int)
    # Without a dot product, bytes are unpacked in registers.
    copies = 2 if a.dtype.itemsize == 1 and not s.target.dot("i8") else 1
    tiling = choose_tiling(s.target, out.shape[-1], 12 if evenly_spaced else 8, copies)
    key = b, batch_rank, tiling.vectors * s.target.lanes, run
    panels = s.packed[key] = s.packed.get(key) or packed_panels(s, *key)
    panels = panels.broadcast(out.shape[:batch_rank] + panels.shape[batch_rank:])
    s.add(
        product,
        out,
        a,
        panels,
        *operands,
        pointwise_from=3,
        formula=formula,
        tiling=tiling,
        tail=run % _per_word(a),
    )


def _per_word(x: Tensor) -> int:
    return 4 // x.dtype.itemsize


def _as_words(a: Tensor, depth_start: int) -> tuple[Tensor, int]:
    """A with a last axis that steps by words, and how many adjacent elements those cover."""
    axes = a.axes if a.is_adjacent(-1) else [*a.axes, (1, 0)]
    (run,) = dims.known([axes.pop()[0]])
    if run % _per_word(a) and len(axes) == depth_start:
        axes.append((1, 0))  # Slabs cut the outermost axis, which must not be the one with a tail.
    return a.strided([*axes, (dims.ceil_div(run, _per_word(a)), _per_word(a))]), run


def _in_words(s: Schedule, b: Tensor, batch_rank: int, run: int) -> Tensor:
    """Narrow weights as [*batch, words, n], with each `run` of the depth padded to whole words."""
    weights = b.array()
    assert weights is not None
    batch, columns = weights.shape[:batch_rank], weights.shape[-1]
    runs = np.moveaxis(weights, -1, batch_rank).reshape(*batch, columns, -1, run)
    dtype = np.dtype(ml_dtypes.bfloat16) if b.dtype == F32 else b.dtype
    padded = np.zeros((*runs.shape[:-1], run + -run % (4 // dtype.itemsize)), dtype)
    padded[..., :run] = runs
    words = s.constant(padded.view(I32).reshape(*batch, columns, -1))
    return words.transposed([*range(batch_rank), batch_rank + 1, batch_rank])


def packed_panels(s: Schedule, b: Tensor, batch_rank: int, width: int, run: int) -> Tensor:
    """[*batch, panel, depth, width]. For weights this happens now, and otherwise at each call."""
    b = _in_words(s, b, batch_rank, run) if run else b
    batch, depth, columns = b.shape[:batch_rank], b.shape[batch_rank:-1], b.shape[-1]
    whole, count = columns // width, dims.ceil_div(columns, width)
    shape = (*batch, count, dims.product(depth), width)
    packed = s.new(b.dtype, shape) if b.array() is None else s.new_constant(b.dtype, shape)
    # Seen as [*batch, *depth, panel, width], which is how b splits.
    spread = packed.split(-2, *depth)
    last = spread.rank - 1
    spread = spread.transposed([*range(batch_rank), *range(batch_rank + 1, last), batch_rank, last])
    s.copy(spread.sliced(-2, 0, whole), b.split(-1, whole, width))
    rest = columns - whole * width
    partial = spread.sliced(-2, whole, count - whole)
    s.copy(partial, s.constant(np.zeros((), b.dtype)))
    s.copy(
        partial.sliced(-1, 0, rest),
        b.sliced(-1, whole * width, rest).split(-1, count - whole, rest),
    )
    return packed
