"""Lowers MatMul, convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plait import ops
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.depthwise_pool import sliding_window
from plait.backends.cpu.kernels.dot_products import MOST_COLUMNS, dot_products
from plait.backends.cpu.kernels.quantise_rows import quantise_rows
from plait.backends.cpu.low_precision.ops import LowPrecision, QuantiseRows
from plait.backends.cpu.lowering.conv_layout import channels_last, gemm_conv, margins
from plait.backends.cpu.lowering.gemm import add_gemm
from plait.backends.cpu.lowering.rules import RULES, float32_only, lowers
from plait.backends.cpu.lowering.schedule import Schedule, innermost
from plait.backends.cpu.lowering.shape_fixer import Result, Site
from plait.backends.cpu.lowering.winograd import add_winograd, patch_side
from plait.backends.tensor import Tensor
from plait.ir import F32, F64, I32, Node, dims

# With fewer channels than this, as in a photograph, a convolution reads planes where they lie.
_FEW_CHANNELS = 8


def unfit_matmul(node: Node) -> str | None:
    b = node.inputs[1].data
    is_narrow = b is not None and b.ndim == 2 and b.shape[1] <= MOST_COLUMNS
    return None if is_narrow and node.output.dtype == F64 else float32_only(node)


@lowers(ops.MatMul, refusal=unfit_matmul, takes_epilogue=True)
def matmul(site: Site, op: ops.MatMul, a: Tensor, b: Tensor) -> Tensor:
    s, result = site.s, site.result()
    if a.dtype == F64:
        products, columns = s.new(F64, result.out.shape), s.copied(b.transposed([1, 0]))
        s.add(dot_products, products, a.resized(-1, b.shape[0]), columns)
        s.map(result.out, [products, *result.operands], result.formula)
        return result.out
    *batch, rows, _ = result.out.shape
    depth = b.shape[-2]
    a = a if a.dtype == F32 else s.with_innermost(a, a.rank - 1)
    a = a.resized(-1, depth).broadcast((*batch, rows, depth))
    if all(size == 1 for size in b.shape[:-2]):
        # One matrix serves the whole batch, which is then just more rows.
        add_gemm(s, result.formula, result.tensors, a, b.strided(b.axes[-2:]), batch_rank=0)
    else:
        b = b.broadcast((1,) * (a.rank - b.rank) + b.shape)
        add_gemm(s, result.formula, result.tensors, a, b, batch_rank=len(batch))
    return result.out


@lowers(ops.Conv, refusal=float32_only, takes_epilogue=True)
def convolution(site: Site, op: ops.Conv, x: Tensor, filters: Tensor, *fill: Tensor) -> Tensor:
    s = site.s
    if gemm_conv(site.node):
        padded = site.fixer.padded.get(site.node.inputs[0]) or readable_by_conv(s, op, x, *fill)
        result = site.result(channels_last(x.rank))
        # Beside AMX, the transforms would take longer than the multiplications that they save.
        is_direct = s.target.multiplies_matrices(padded.dtype)
        if not is_direct and (side := patch_side(op, padded, filters, s.target.lanes)):
            add_winograd(s, result, padded, filters, side)
        else:
            conv(s, result, op, padded, filters)
    else:
        slide(s, result := site.result(channels_last(x.rank)), op, x, filters, *fill)
    return result.out


@lowers(LowPrecision, takes_epilogue=True)
def low_precision(site: Site, op: LowPrecision, *inputs: Tensor) -> Tensor | Sequence[Tensor]:
    return RULES[type(op.inner)].lower(site, op.inner, *inputs)


@lowers(QuantiseRows)
def quantised_rows(site: Site, op: QuantiseRows, x: Tensor) -> Sequence[Tensor]:
    results = [site.s.new(y.dtype, y.shape) for y in site.node.outputs]
    site.s.add(quantise_rows, *results, site.s.with_innermost(x, x.rank - 1))
    return results


def readable_by_conv(s: Schedule, op: ops.Conv, x: Tensor, fill: Tensor | None = None) -> Tensor:
    """x with its padding, in a layout that the GEMM reads well."""
    planar = not x.is_adjacent(1) and dims.typical(x.shape[1]) < _FEW_CHANNELS
    before, after = margins(op)
    if all(amount == 0 for amount in before + after):
        return x if planar else s.with_innermost(x, 1)
    order = x.order if planar else channels_last(x.rank)
    whole, inside = s.framed(x.shape, before, after, fill or s.constant(np.zeros((), F32)), order)
    s.copy(inside, x)
    return whole


def conv(s: Schedule, result: Result, op: ops.Conv, padded: Tensor, filters: Tensor) -> None:
    """A GEMM for each group, whose A is a view of the input with overlapping windows."""
    rank, groups = padded.rank, op.groups
    batch, channels, *space = result.out.shape
    pixel_steps, tap_steps = [], []
    for sweep, size, stride in zip(op.window, space, padded.strides[2:], strict=True):
        pixel_steps.append((size, stride * sweep.stride))
        tap_steps.append((sweep.size, stride * sweep.dilation))
    group, channel = padded.split(1, groups, filters.shape[1]).axes[1:3]
    # The depth runs in the order of the input's memory, and the filters are packed to match.
    depth = padded.strided([channel, *tap_steps])
    depth_steps = depth.transposed(depth.order).axes
    a = padded.strided([group, (batch, padded.strides[0]), *pixel_steps, *depth_steps])
    grouped = filters.split(0, groups, channels // groups)
    b = grouped.transposed([0, *(2 + i for i in depth.order), 1])
    by_group = [1, 0, *range(3, rank + 1), 2]
    tensors = [x.split(1, groups, channels // groups).transposed(by_group) for x in result.tensors]
    add_gemm(s, result.formula, tensors, a, b, batch_rank=1)


def _float32_or_bytes(node: Node) -> str | None:
    return None if node.output.dtype.char in "bB" else float32_only(node)


@lowers(ops.MaxPool, ops.AveragePool, refusal=_float32_or_bytes, takes_epilogue=True)
def pool(site: Site, op: ops.Pool, x: Tensor) -> Tensor:
    """Pools are separable, so axes before the last two take a pass each."""
    s, result = site.s, site.result(channels_last(x.rank))
    for axis, sweep in enumerate(op.window[:-2], start=2):
        shape = (*x.shape[:axis], result.out.shape[axis], *x.shape[axis + 1 :])
        dtype = x.dtype if isinstance(op, ops.MaxPool) else F32
        pooled = s.new(dtype, shape, channels_last(x.rank))
        order = innermost(range(x.rank), axis)
        part = Result(pooled.transposed(order), (), Formula())
        slide(s, part, replace(op, window=(sweep,)), x.transposed(order))
        x = pooled
    slide(s, result, replace(op, window=op.window[-2:]), x)
    return result.out


def slide(
    s: Schedule,
    result: Result,
    op: ops.Windowed,
    x: Tensor,
    filters: Tensor | None = None,
    fill: Tensor | None = None,
) -> None:
    """Depthwise convolution or pooling, over the last axis or the last two."""
    x = s.with_innermost(x.resized(1, result.out.shape[1]), 1)
    images = [t.transposed(channels_last(x.rank)) for t in (result.out, x, *result.operands)]
    if fill and filters and (shorts := filters.array()) is not None:
        filters = s.constant(shorts.view(np.uint16).astype(I32))  # As `short_fma` takes them.
    weights = [s.copied(w.transposed([1, *range(2, w.rank), 0])) for w in [filters] if w]
    if len(op.window) == 1:
        op = replace(op, window=(ops.Sweep(1), *op.window))
        images = [t.split(-2, 1, t.shape[-2]) for t in images]
    else:
        weights = [w.strided(w.axes[1:]) for w in weights]
    weights += [fill.broadcast((1,))] if fill else []
    s.add(
        sliding_window,
        *images[:2],
        *weights,
        *images[2:],
        pointwise_from=2 + len(weights),
        target=s.suiting(*images),
        formula=result.formula,
        op=op,
    )
