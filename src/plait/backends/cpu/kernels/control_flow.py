"""Kernels that decide which step runs next. Their operands are scalars, but for the rows."""

from __future__ import annotations

from plait.backends.cpu.dsl import Kernel, View
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.elementwise import elementwise

_CYCLES = 10


def jump_if(k: Kernel, condition: View, *, holds: bool) -> None:
    for _ in k.work(1, cycles=_CYCLES):
        with k.when(condition[()] == holds):
            k.jump()


def enter_loop(k: Kernel, iteration: View, limit: View, go: View) -> None:
    """Jumps past a loop that has no iterations."""
    for _ in k.work(1, cycles=_CYCLES):
        iteration[()] = 0
        with k.when(~go[()] | (limit[()] <= 0)):
            k.jump()


def repeat_loop(k: Kernel, iteration: View, limit: View, go: View) -> None:
    for _ in k.work(1, cycles=_CYCLES):
        iteration[()] = following = iteration[()] + 1
        with k.when(go[()] & (following < limit[()])):
            k.jump()


def write_row(k: Kernel, rows: View, x: View, iteration: View) -> None:
    """The loop's limit keeps the iteration within the rows."""
    elementwise(k, rows.at(iteration[()]), x, formula=Formula())
