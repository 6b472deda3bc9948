"""Lowers running totals."""

from __future__ import annotations

from plait.backends.cpu.kernels.cumulative import cumulate_across, cumulate_along
from plait.backends.cpu.lowering.lines import along
from plait.backends.cpu.lowering.rules import lowers, native_types
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.tensor import Tensor
from plait.ops.cumulative import Cumulative


@lowers(Cumulative, refusal=native_types)
def cumulative(site: Site, op: Cumulative, x: Tensor) -> Tensor:
    result = site.new(order := site.order_like([x]))
    out, x = along(op.axis, order, result, x)
    kernel = cumulate_along if out.shape[-1] == 1 else cumulate_across
    site.s.add(kernel, out, x, combine=op.combine)
    return result
