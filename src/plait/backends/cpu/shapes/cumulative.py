"""Shapes for running totals."""

from __future__ import annotations

from plait.backends.cpu.kernels.cumulative import cumulate_across, cumulate_along
from plait.backends.cpu.shapes.lines import along
from plait.backends.cpu.shapes.rules import Site, native_types, shapes_for
from plait.backends.tensor import Tensor
from plait.ops.cumulative import Cumulative


@shapes_for(Cumulative, refusal=native_types)
def cumulative(site: Site, op: Cumulative, x: Tensor) -> Tensor:
    result = site.new(order := site.order_like([x]))
    out, x = along(op.axis, order, result, x)
    kernel = cumulate_along if out.shape[-1] == 1 else cumulate_across
    site.s.add(kernel, out, x, combine=op.combine)
    return result
