"""Lowers the ops that read positions from data. Their results keep the order of the data."""

from __future__ import annotations

from plait.backends.cpu.kernels import indexing
from plait.backends.cpu.lowering.lines import along
from plait.backends.cpu.lowering.rules import lowers, native_types
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.tensor import Tensor, coalesce
from plait.ir import Node, dims
from plait.ops.indexing import Gather, GatherElements, GatherND, Scatter, ScatterElements, ScatterND


@lowers(Gather)
def gather(site: Site, op: Gather, x: Tensor, indices: Tensor) -> Tensor:
    s, axis, picks = site.s, op.axis, dims.product(indices.shape)
    order = site.order_like([x])
    out = result = site.new(order)
    if indices.rank != 1:  # Then the ranks differ, so the result is row-major and this is a view.
        out = s.reshaped(result, (*x.shape[:axis], picks, *x.shape[axis + 1 :]))
    out, x = along(axis, order, out, x)
    rows = s.reshaped(indices, (picks, 1)).broadcast((*out.shape[:-1], 1))
    s.add(indexing.gather, out, x, rows)
    return result


@lowers(GatherND)
def gather_nd(site: Site, op: GatherND, x: Tensor, indices: Tensor) -> Tensor:
    s, result = site.s, site.new()
    first, (depth,) = op.batch_axes, dims.known(indices.shape[-1:])
    outer, picks = dims.product(indices.shape[:first]), dims.product(indices.shape[first:-1])
    width = dims.product(x.shape[first + depth :])
    s.add(
        indexing.gather,
        s.reshaped(result, (outer, picks, width)),
        s.reshaped(x, (dims.product(x.shape[:first]), *x.shape[first : first + depth], width)),
        s.reshaped(indices, (outer, picks, depth)),
    )
    return result


@lowers(GatherElements)
def gather_elements(site: Site, op: GatherElements, x: Tensor, indices: Tensor) -> Tensor:
    result = site.new(order := site.order_like([x]))
    site.s.add(indexing.gather_elements, *along(op.axis, order, result, indices, x))
    return result


def _cannot_combine(node: Node) -> str | None:
    return native_types(node) if isinstance(node.op, Scatter) and node.op.combine else None


def _copy_to_update(site: Site, x: Tensor) -> Tensor:
    result = site.new(site.order_like([x]))
    site.s.copy(result, x)
    return result


@lowers(ScatterElements, refusal=_cannot_combine)
def scatter_elements(
    site: Site, op: ScatterElements, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    result = _copy_to_update(site, x)
    indices, out, updates = along(op.axis, result.order, indices, result, updates)
    site.s.add(indexing.scatter_elements, out, indices, updates, combine=op.combine)
    return result


@lowers(ScatterND, refusal=_cannot_combine)
def scatter_nd(site: Site, op: ScatterND, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    s, result = site.s, _copy_to_update(site, x)
    (depth,), picks = dims.known(indices.shape[-1:]), dims.product(indices.shape[:-1])
    updates = s.reshaped(updates, (picks, *updates.shape[indices.rank - 1 :]))

    # The axes that are not addressed lead, all but the innermost.
    free = [axis for axis in result.order if axis >= depth]
    out = result.transposed([*free, *range(depth)])
    updates = updates.transposed([*(axis - depth + 1 for axis in free), 0])
    out, updates = coalesce([out, updates], 0, len(free))
    width = updates.rank - 2
    out, updates = (
        t.transposed([*range(width), *range(width + 1, t.rank), width]) for t in (out, updates)
    )
    s.add(indexing.scatter, out, s.reshaped(indices, (picks, depth)), updates, combine=op.combine)
    return result
