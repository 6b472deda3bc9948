"""Lowers the ops that find positions."""

from __future__ import annotations

from plait.backends.cpu.kernels import nms, selection
from plait.backends.cpu.lowering.lines import along, rows
from plait.backends.cpu.lowering.rules import lowers, native_types
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.tensor import Tensor
from plait.ops.nms import Suppress
from plait.ops.selection import ArgExtreme, ArgSort, NonZero


@lowers(ArgExtreme, refusal=native_types)
def arg_extreme(site: Site, op: ArgExtreme, x: Tensor) -> Tensor:
    result = site.new(x.order)
    out, columns = along(op.axis, x.order, result, x)
    if out.shape[-1] == 1:
        site.s.add(selection.arg_extreme_along, *rows(op.axis, x.order, result, x), op=op)
    else:
        site.s.add(selection.arg_extreme_across, out, columns, op=op)
    return result


@lowers(ArgSort, refusal=native_types)
def arg_sort(site: Site, op: ArgSort, x: Tensor) -> Tensor:
    result = site.new()
    site.s.add(selection.arg_sort, *rows(op.axis, x.order, result, x), descending=op.descending)
    return result


@lowers(NonZero)
def nonzero(site: Site, op: NonZero, x: Tensor) -> Tensor:
    site.s.add(selection.nonzero, result := site.new(), x)
    return result


@lowers(Suppress)
def suppress(site: Site, op: Suppress, *inputs: Tensor) -> Tensor:
    site.s.add(nms.suppress, result := site.new(), *inputs)
    return result
