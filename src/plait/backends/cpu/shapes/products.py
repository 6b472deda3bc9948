"""Shapes for matrix products, convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plait import ops
from plait.backends.cpu.formula import Formula, Fused
from plait.backends.cpu.kernels.product import product
from plait.backends.cpu.kernels.tiling import choose_tiling
from plait.backends.cpu.kernels.window import sliding_window
from plait.backends.cpu.shapes.rules import Result, Site, float32_only, shapes_for
from plait.backends.cpu.shapes.schedule import Schedule, innermost
from plait.backends.cpu.shapes.tensor import Tensor, coalesce
from plait.ir import F32, Node, Shape, dims

# With fewer channels than this, as in a photograph, a convolution reads planes where they lie.
_FEW_CHANNELS = 8


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


@shapes_for(ops.MatMul, refusal=float32_only, takes_epilogue=True)
def matmul(site: Site, op: ops.MatMul, a: Tensor, b: Tensor) -> Tensor:
    s, result = site.s, site.result()
    *batch, rows, _ = result.out.shape
    depth = b.shape[-2]
    a = a.resized(-1, depth).broadcast((*batch, rows, depth))
    if all(size == 1 for size in b.shape[:-2]):
        # One matrix serves the whole batch, which is then just more rows.
        _product(s, result.formula, result.tensors, a, b.strided(b.axes[-2:]), batch_rank=0)
    else:
        b = b.broadcast((1,) * (a.rank - b.rank) + b.shape)
        _product(s, result.formula, result.tensors, a, b, batch_rank=len(batch))
    return result.out


def product_conv(node: Node) -> ops.Conv | None:
    """The node's convolution, if the product kernel runs it: unless it is plainly depthwise."""
    op = node.op.anchor if isinstance(node.op, Fused) else None
    if not isinstance(op, ops.Conv):
        return None
    filters = node.inputs[1]
    fits = filters.shape[:2] == (op.groups, 1) and op.groups > 1 and len(op.window) <= 2
    return None if fits and filters.data is not None and np.isfinite(filters.data).all() else op


@shapes_for(ops.Conv, refusal=float32_only, takes_epilogue=True)
def convolution(site: Site, op: ops.Conv, x: Tensor, filters: Tensor) -> Tensor:
    if product_conv(site.node):
        padded = site.fixer.padded.get(site.node.inputs[0]) or readable_by_conv(site.s, op, x)
        conv(site.s, result := site.result(channels_last(x.rank)), op, padded, filters)
    else:
        slide(site.s, result := site.result(channels_last(x.rank)), op, x, filters)
    return result.out


def margins(op: ops.Conv) -> tuple[Shape, Shape]:
    return (0, 0, *(w.before for w in op.window)), (0, 0, *(w.after for w in op.window))


def readable_by_conv(s: Schedule, op: ops.Conv, x: Tensor) -> Tensor:
    """x with its padding, in a layout that the product reads well."""
    planar = not x.is_adjacent(1) and dims.typical(x.shape[1]) < _FEW_CHANNELS
    before, after = margins(op)
    if all(amount == 0 for amount in before + after):
        return x if planar else s.with_innermost(x, 1)
    order = x.order if planar else channels_last(x.rank)
    whole, inside = s.framed(x.shape, before, after, s.constant(np.zeros((), F32)), order)
    s.copy(inside, x)
    return whole


def conv(s: Schedule, result: Result, op: ops.Conv, padded: Tensor, filters: Tensor) -> None:
    """A product for each group, whose A is a view of the input with overlapping windows."""
    rank, groups = padded.rank, op.groups
    batch, channels, *space = result.out.shape
    pixel_steps, tap_steps = [], []
    for sweep, size, stride in zip(op.window, space, padded.strides[2:], strict=True):
        pixel_steps.append((size, stride * sweep.stride))
        tap_steps.append((sweep.size, stride * sweep.dilation))
    group, channel = padded.split(1, groups, filters.shape[1]).axes[1:3]
    # The depth runs in the order of the input's memory, and the filters are packed to match.
    depth = padded.strided([channel, *tap_steps])
    a = padded.strided(
        [group, (batch, padded.strides[0]), *pixel_steps, *depth.transposed(depth.order).axes]
    )
    b = filters.split(0, groups, channels // groups).transposed(
        [0, *(2 + i for i in depth.order), 1]
    )
    by_group = [1, 0, *range(3, rank + 1), 2]
    tensors = [x.split(1, groups, channels // groups).transposed(by_group) for x in result.tensors]
    _product(s, result.formula, tensors, a, b, batch_rank=1)


@shapes_for(ops.MaxPool, ops.AveragePool, refusal=float32_only, takes_epilogue=True)
def pool(site: Site, op: ops.Pool, x: Tensor) -> Tensor:
    """Pools are separable, so axes before the last two take a pass each."""
    s, result = site.s, site.result(channels_last(x.rank))
    for axis, sweep in enumerate(op.window[:-2], start=2):
        shape = (*x.shape[:axis], result.out.shape[axis], *x.shape[axis + 1 :])
        pooled = s.new(F32, shape, channels_last(x.rank))
        order = innermost(range(x.rank), axis)
        part = Result(pooled.transposed(order), (), Formula())
        slide(s, part, replace(op, window=(sweep,)), x.transposed(order))
        x = pooled
    slide(s, result, replace(op, window=op.window[-2:]), x)
    return result.out


def slide(s: Schedule, result: Result, op: ops.Windowed, x: Tensor, *filters: Tensor) -> None:
    """Depthwise convolution or pooling, over the last axis or the last two."""
    x = s.with_innermost(x.resized(1, result.out.shape[1]), 1)
    images = [t.transposed(channels_last(x.rank)) for t in (result.out, x, *result.operands)]
    weights = [s.copied(w.transposed([1, *range(2, w.rank), 0])) for w in filters]
    if len(op.window) == 1:
        op = replace(op, window=(ops.Sweep(1), *op.window))
        images = [t.split(-2, 1, t.shape[-2]) for t in images]
    else:
        weights = [w.strided(w.axes[1:]) for w in weights]
    s.add(
        sliding_window,
        *images[:2],
        *weights,
        *images[2:],
        pointwise_from=2 + len(weights),
        formula=result.formula,
        op=op,
    )


def _product(
    s: Schedule, formula: Formula, tensors: Sequence[Tensor], a: Tensor, b: Tensor, batch_rank: int
) -> None:
    """`tensors` are [*batch, *rows, n], `a` is [*batch, *rows, *depth], `b` [*batch, *depth, n]."""
    depth_start = tensors[0].rank - 1
    (a,) = coalesce([a], depth_start, a.rank)
    out, a, *operands = coalesce([tensors[0], a, *tensors[1:]], batch_rank, depth_start)
    # Rows that are not a fixed distance apart each take a general register.
    evenly_spaced = out.rank == batch_rank + 2 and isinstance(a.strides[batch_rank], int)
    tiling = choose_tiling(s.target, out.shape[-1], 12 if evenly_spaced else 8)
    key = b, batch_rank, tiling.vectors * s.target.lanes
    panels = s.packed[key] = s.packed.get(key) or _packed(s, *key)
    panels = panels.broadcast(out.shape[:batch_rank] + panels.shape[batch_rank:])
    s.add(product, out, a, panels, *operands, pointwise_from=3, formula=formula, tiling=tiling)


def _packed(s: Schedule, b: Tensor, batch_rank: int, width: int) -> Tensor:
    """[*batch, panel, depth, width]. For weights this happens now, and otherwise at each call."""
    batch, depth, columns = b.shape[:batch_rank], b.shape[batch_rank:-1], b.shape[-1]
    whole, count = columns // width, dims.ceil_div(columns, width)
    shape = (*batch, count, dims.product(depth), width)
    packed = s.new(F32, shape) if b.array() is None else s.new_constant(F32, shape)
    # Seen as [*batch, *depth, panel, width], which is how b splits.
    spread = packed.split(-2, *depth)
    last = spread.rank - 1
    spread = spread.transposed([*range(batch_rank), *range(batch_rank + 1, last), batch_rank, last])
    s.copy(spread.sliced(-2, 0, whole), b.split(-1, whole, width))
    rest = columns - whole * width
    partial = spread.sliced(-2, whole, count - whole)
    s.copy(partial, s.constant(np.zeros((), F32)))
    s.copy(
        partial.sliced(-1, 0, rest),
        b.sliced(-1, whole * width, rest).split(-1, count - whole, rest),
    )
    return packed
