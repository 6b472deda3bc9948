"""A call of the GEMM: its tile, its A seen as words, and its B packed into panels."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from plait.backends.cpu.dsl.amx import SIDE
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.gemm import gemm
from plait.backends.cpu.kernels.gemm_amx import TILE, gemm_amx
from plait.backends.cpu.kernels.tiling import choose_tiling
from plait.backends.cpu.lowering.byte_pairs import without_excess
from plait.backends.cpu.lowering.schedule import Schedule
from plait.backends.tensor import Tensor, coalesce
from plait.ir import F32, I32, Dim, DType, dims

# In pixels, and in multiply-adds for each row of a tile.
_WIDE_LINE, _SHALLOW = 24, 640


def add_gemm(
    s: Schedule,
    formula: Formula,
    tensors: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    batch_rank: int,
    stored: DType | None = None,
) -> None:
    """`tensors` are [*batch, *rows, n], `a` is [*batch, *rows, *depth], `b` [*batch, *depth, n]."""
    depth_start = tensors[0].rank - 1
    (a,) = coalesce([a], depth_start, a.rank)
    a, run = (a, 0) if a.dtype == F32 else _as_words(a, depth_start)
    if _suits_amx(s, a, depth_start, tensors[0].shape[-1]):
        _add_amx_gemm(s, formula, tensors, a, b, batch_rank, run)
        return
    out, a, *operands = coalesce([tensors[0], a, *tensors[1:]], batch_rank, depth_start)
    by_lines = _goes_by_lines(s, out, a, batch_rank)
    # Rows that are not a fixed distance apart each take a general register.
    step = a.strides[out.rank - 2]
    evenly_spaced = (by_lines or out.rank == batch_rank + 2) and isinstance(step, int)
    # Without a dot product, bytes are unpacked in registers.
    copies = 2 if a.dtype.itemsize == 1 and not s.target.dot("i8") else 1
    target = s.suiting(out, a, *operands)
    widest = 3 if a.dtype == F32 and stored is None else 2
    tiling = choose_tiling(target, out.shape[-1], 12 if evenly_spaced else 8, copies, widest)
    key = b, batch_rank, tiling.vectors * target.lanes, run
    if key not in s.packed:
        s.packed[key] = packed_panels(s, *key)
        if a.dtype.itemsize == 1 and target.sums_pairs:
            s.excess[key] = without_excess(s, s.packed[key], run)
    excess, span = s.excess.get(key, (None, 0))
    if span > 1:
        a, tiling = a.split(-1, a.shape[-1] // span, span), tiling.beside_pairs(target, span)
    packed = [s.packed[key], *filter(None, [excess])]
    packed = [x.broadcast(out.shape[:batch_rank] + x.shape[batch_rank:]) for x in packed]
    if by_lines:
        tiling, outer = tiling.evened(out.shape[-2]), out.rank - 2
        order = [*range(batch_rank, outer), *range(batch_rank)]
        lines = [(n, 0) for n in out.shape[batch_rank:outer]]
        packed = [x.strided([*lines, *x.axes]) for x in packed]
        out, a, *operands = (
            x.transposed([*order, *range(outer, x.rank)]) for x in (out, a, *operands)
        )
    s.add(
        gemm,
        out,
        a,
        packed[0],
        *operands,
        *packed[1:],
        pointwise_from=3,
        target=target,
        formula=formula,
        tiling=tiling,
        stored=stored,
        span=span,
        tail=run % _per_word(a),
    )


def _suits_amx(s: Schedule, a: Tensor, depth_start: int, columns: Dim) -> bool:
    """A square that is mostly padding does not pay for the gathering of its rows."""
    depth = dims.typical(dims.product(a.shape[depth_start:]))
    return s.target.multiplies_matrices(a.dtype) and min(depth, dims.typical(columns)) >= SIDE


def _add_amx_gemm(
    s: Schedule,
    formula: Formula,
    tensors: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    batch_rank: int,
    run: int,
) -> None:
    depth_start = tensors[0].rank - 1
    depth_rank = a.rank - depth_start
    (a,) = coalesce([a], batch_rank, depth_start)
    out, *operands = coalesce(tensors, batch_rank, depth_start)
    key = b, batch_rank, TILE, run, SIDE
    panels = s.packed[key] = s.packed.get(key) or packed_panels(s, *key)
    s.add(
        gemm_amx,
        out,
        a,
        panels.broadcast(out.shape[:batch_rank] + panels.shape[batch_rank:]),
        *operands,
        pointwise_from=3,
        formula=formula,
        depth_rank=depth_rank,
        tail=run % _per_word(a),
    )


def _goes_by_lines(s: Schedule, out: Tensor, a: Tensor, batch_rank: int) -> bool:
    """Whether each line of an image is a GEMM of its own, whose rows are evenly spaced.

    That spares each row the search for its address, which shows beside a shallow GEMM.
    """
    depth = dims.typical(dims.product(a.shape[out.rank - 1 :]))
    width, columns = out.shape[-2], dims.typical(out.shape[-1])
    vectors = -(-columns // s.target.lanes)
    least = _WIDE_LINE if vectors > 1 else _WIDE_LINE // 4
    is_wide = not isinstance(width, int) or width >= least
    fits_cache = depth * columns * 4 <= s.target.l2_bytes // 8
    is_shallow = depth * min(vectors, 4) <= _SHALLOW and fits_cache
    return out.rank > batch_rank + 2 and is_wide and is_shallow


def _per_word(x: Tensor) -> int:
    return 4 // x.dtype.itemsize


def _as_words(a: Tensor, depth_start: int) -> tuple[Tensor, int]:
    """A with a last axis that steps by words, and how many adjacent elements those cover."""
    axes = a.axes if a.is_adjacent(-1) else [*a.axes, (1, 0)]
    (run,) = dims.known([axes.pop()[0]])
    if run % _per_word(a) and len(axes) == depth_start:
        axes.append((1, 0))  # Slabs cut the outermost axis, which must not be the one with a tail.
    return a.strided([*axes, (dims.ceil_div(run, _per_word(a)), _per_word(a))]), run


def _in_words(s: Schedule, b: Tensor, batch_rank: int, run: int, multiple: int) -> Tensor:
    """int8 or bfloat16 weights as [*batch, words, n], each `run` of the depth in whole words.

    The words are padded to a `multiple`.
    """
    weights = b.array()
    assert weights is not None
    batch, columns = weights.shape[:batch_rank], weights.shape[-1]
    runs = np.moveaxis(weights, -1, batch_rank).reshape(*batch, columns, -1, run)
    dtype = np.dtype(ml_dtypes.bfloat16) if b.dtype == F32 else b.dtype
    padded = np.zeros((*runs.shape[:-1], run + -run % (4 // dtype.itemsize)), dtype)
    padded[..., :run] = runs
    lines = padded.view(I32).reshape(*batch, columns, -1)
    if short := -lines.shape[-1] % multiple:
        lines = np.pad(lines, [*[(0, 0)] * (batch_rank + 1), (0, short)])
    words = s.constant(lines)
    return words.transposed([*range(batch_rank), batch_rank + 1, batch_rank])


def packed_panels(
    s: Schedule, b: Tensor, batch_rank: int, width: int, run: int, multiple: int = 1
) -> Tensor:
    """[*batch, panel, depth, width]. For weights this happens now, and otherwise at each call."""
    b = _in_words(s, b, batch_rank, run, multiple) if run else b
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
    leftover = b.sliced(-1, whole * width, rest).split(-1, count - whole, rest)
    s.copy(partial.sliced(-1, 0, rest), leftover)
    return packed
