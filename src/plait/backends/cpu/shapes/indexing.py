"""Shapes for the ops that read positions from data."""

from __future__ import annotations

from plait import ops
from plait.backends.cpu.kernels import movement
from plait.backends.cpu.shapes.rules import Site, shapes_for
from plait.backends.cpu.shapes.tensor import Tensor
from plait.ir import dims


@shapes_for(ops.Gather, ops.GatherND)
def gather(site: Site, op: ops.Gather | ops.GatherND, x: Tensor, indices: Tensor) -> Tensor:
    s, out = site.s, site.new()
    if isinstance(op, ops.Gather):
        first, depth = op.axis, 1
        picks = dims.product(indices.shape)
        indices = s.reshaped(indices, (1, picks, 1))
    else:
        first, (depth,) = op.batch_axes, dims.known(indices.shape[-1:])
        picks = dims.product(indices.shape[first:-1])
        indices = s.reshaped(indices, (dims.product(indices.shape[:first]), picks, depth))
    outer, width = dims.product(x.shape[:first]), dims.product(x.shape[first + depth :])
    x = s.reshaped(x, (outer, *x.shape[first : first + depth], width))
    s.add(
        movement.gather,
        s.reshaped(out, (outer, picks, width)),
        x,
        indices.broadcast((outer, picks, depth)),
    )
    return out
