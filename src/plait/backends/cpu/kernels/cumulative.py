"""Running totals, taken strictly in order so that floats round as the definition says."""

from __future__ import annotations

from plait.backends.cpu.dsl import Kernel, View
from plait.backends.cpu.kernels.elementwise import LOWERINGS
from plait.ir import Op, dims


def cumulate_along(k: Kernel, out: View, x: View, *, combine: Op) -> None:
    """Along the last axis but one, where the last has size one."""
    *outer, length, _ = out.shape
    for index in k.work(*outer, cycles=4 * length + 8, flops=x.shape):
        total = k.variable(x[*index, 0, 0])
        out[*index, 0, 0] = total.value
        for i in k.range(1, length):
            total.value = LOWERINGS[type(combine)](k, total.value, x[*index, i, 0])
            out[*index, i, 0] = total.value


def cumulate_across(k: Kernel, out: View, x: View, *, combine: Op) -> None:
    """Along the last axis but one, with a total in each lane."""
    *outer, length, width = out.shape
    blocks = dims.ceil_div(width, k.lanes)
    for *index, block in k.work(*outer, blocks, cycles=8 * length + 8, flops=x.shape):
        column = block * k.lanes
        count = None if width % k.lanes == 0 else k.minimum(width - column, k.lanes)
        total = k.variable(x.vector(*index, 0, column, count=count))
        out.store(*index, 0, column, value=total.value, count=count)
        for i in k.range(1, length):
            row = x.vector(*index, i, column, count=count)
            total.value = LOWERINGS[type(combine)](k, total.value, row)
            out.store(*index, i, column, value=total.value, count=count)
