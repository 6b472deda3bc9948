"""The int8 GEMM's inner loops where products are summed in 16 bits.

`lowering/byte_pairs.py` has cut the weights so that no sum overflows, and lists what they lost.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from plait.backends.cpu.dsl import Expr, Kernel, Tile, View, packed
from plait.ir import I64, DType


def dot(total: Expr, x: Expr, weights: Expr, dtype: DType) -> Expr:
    return packed.dot_in_pairs(total, [x], [weights], dtype)


def micro_kernel(
    k: Kernel, acc: Tile, rows: Sequence[View], panel: View, each_step: Callable[[], None] | None
) -> None:
    """As the GEMM's own, where the few words of a row's innermost axis share a sum."""
    *outer, groups, span = rows[0].extents
    assert isinstance(span, int)
    line, panel = k.variable(0), panel.opaque()
    columns = range(0, acc.vectors * k.lanes, k.lanes)
    for index in k.indices(outer):
        runs = [row.at(*index).opaque() for row in rows]
        for group in k.range(groups):
            lines = panel.starting(line.value)
            weights = [[lines.vector(p, column) for p in range(span)] for column in columns]
            for i, run in enumerate(runs):
                xs = [k.splat(run.at(group).word(p)) for p in range(span)]
                for j, own in enumerate(weights):
                    acc[i, j] = packed.dot_in_pairs(acc[i, j], xs, own, run.dtype)
            line.value += span
            for step in [each_step] * span if each_step else []:
                step()


def add_excess(k: Kernel, acc: Tile, rows: Sequence[View], header: View, tail: int) -> None:
    """The panel's lines of excess, each times the word of the rows at its place."""
    to_lines, to_places, whole, total = (header[n].astype(I64) for n in range(4))
    lines, places = header.offset(to_lines).opaque(), header.offset(to_places).opaque()
    for count in [None, tail] if tail else [None]:
        for number in k.range(whole, total) if count else k.range(whole):
            *outer, inner = k.unravel(places[number].astype(I64), rows[0].shape)
            line = lines.offset(number * acc.vectors * k.lanes)
            weights = [line.vector(j * k.lanes) for j in range(acc.vectors)]
            for i, row in enumerate(rows):
                x = k.splat(row.at(*outer).word(inner, count))
                for j, weight in enumerate(weights):
                    acc[i, j] = dot(acc[i, j], x, weight, row.dtype)
