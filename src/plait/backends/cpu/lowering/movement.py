"""Lowers the ops that move elements. Most are views."""

from __future__ import annotations

from itertools import accumulate

from plait import ops
from plait.backends.cpu.kernels import movement
from plait.backends.cpu.lowering.rules import lowers
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.tensor import Tensor


@lowers(ops.Reshape)
def reshape(site: Site, op: ops.Reshape, x: Tensor) -> Tensor:
    return site.s.reshaped(x, op.shape)


@lowers(ops.Transpose)
def transpose(site: Site, op: ops.Transpose, x: Tensor) -> Tensor:
    return x.transposed(op.order)


@lowers(ops.Expand)
def expand(site: Site, op: ops.Expand, x: Tensor) -> Tensor:
    return x.broadcast(site.value.shape)


@lowers(ops.Slice)
def slice_(site: Site, op: ops.Slice, x: Tensor) -> Tensor:
    return x.sliced(op.axis, op.start, op.count, op.step)


@lowers(ops.Concat)
def concat(site: Site, op: ops.Concat, *parts: Tensor) -> Tensor:
    out = site.fixer.joined.get(site.value) or site.result(site.order_like(parts)).out
    starts = accumulate((part.shape[op.axis] for part in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        site.s.copy(out.sliced(op.axis, start, part.shape[op.axis]).sized_as(part.shape), part)
    return out


@lowers(ops.Pad)
def pad(site: Site, op: ops.Pad, x: Tensor, fill: Tensor) -> Tensor:
    out, inside = site.s.framed(x.shape, op.before, op.after, fill, site.order_like([x]))
    site.s.copy(inside, x)
    return out


@lowers(ops.Extents)
def extents(site: Site, op: ops.Extents) -> Tensor:
    out = site.new()
    site.s.add(movement.extents, site.s.reshaped(out, (len(op.elements),)), elements=op.elements)
    return out


@lowers(ops.Iota)
def iota(site: Site, op: ops.Iota) -> Tensor:
    site.s.add(movement.iota, out := site.new())
    return out
