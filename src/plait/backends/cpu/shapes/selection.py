"""Shapes for the ops that find positions."""

from __future__ import annotations

from plait.backends.cpu.kernels import selection, suppression
from plait.backends.cpu.shapes.lines import along, rows
from plait.backends.cpu.shapes.rules import Site, native_types, shapes_for
from plait.backends.tensor import Tensor
from plait.ops.selection import ArgExtreme, ArgSort, NonZero
from plait.ops.suppression import Suppress


@shapes_for(ArgExtreme, refusal=native_types)
def arg_extreme(site: Site, op: ArgExtreme, x: Tensor) -> Tensor:
    result = site.new(x.order)
    out, columns = along(op.axis, x.order, result, x)
    if out.shape[-1] == 1:
        site.s.add(selection.arg_extreme_along, *rows(op.axis, x.order, result, x), op=op)
    else:
        site.s.add(selection.arg_extreme_across, out, columns, op=op)
    return result


@shapes_for(ArgSort, refusal=native_types)
def arg_sort(site: Site, op: ArgSort, x: Tensor) -> Tensor:
    result = site.new()
    site.s.add(selection.arg_sort, *rows(op.axis, x.order, result, x), descending=op.descending)
    return result


@shapes_for(NonZero)
def nonzero(site: Site, op: NonZero, x: Tensor) -> Tensor:
    site.s.add(selection.nonzero, result := site.new(), x)
    return result


@shapes_for(Suppress)
def suppress(site: Site, op: Suppress, *inputs: Tensor) -> Tensor:
    site.s.add(suppression.suppress, result := site.new(), *inputs)
    return result
