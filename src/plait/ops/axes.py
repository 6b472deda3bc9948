"""How each primitive maps its inputs' axes to its result's."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeAlias

from plait.ir import Op, Shape
from plait.ops.blocks import PackedMatMul
from plait.ops.cumulative import Cumulative
from plait.ops.elementwise import Elementwise
from plait.ops.indexing import Gather, GatherElements, GatherND, ScatterElements
from plait.ops.matmul import MatMul
from plait.ops.movement import Concat, Expand, Pad, Slice, Transpose
from plait.ops.nms import Suppress
from plait.ops.reduce import Reduce
from plait.ops.resize import Resample
from plait.ops.selection import ArgSort
from plait.ops.trees import TreeEnsemble
from plait.ops.window import Filtering, Pool

# For an axis of the result, that of each input. None stands for an input that is needed whole.
AxisMap: TypeAlias = dict[int, Sequence[int | None]]


def parallel_axes(op: Op, shapes: Sequence[Shape], rank: int) -> AxisMap:
    """The result's axes along which the op does the same at each position, and mixes none.

    An input's axis of size one may be broadcast along it. An op that is not listed claims nothing.
    """
    ranks = [len(shape) for shape in shapes]

    def aligned(axis: int) -> list[int | None]:
        return [axis - rank + each if axis >= rank - each else None for each in ranks]

    def all_but(mixed: Collection[int], together: int = 1) -> AxisMap:
        rest = [None] * (len(shapes) - together)
        return {axis: [axis] * together + rest for axis in range(rank) if axis not in mixed}

    match op:
        case Elementwise() | Expand():
            return {axis: aligned(axis) for axis in range(rank)}
        case MatMul():
            matrices: AxisMap = {rank - 2: (ranks[0] - 2, None), rank - 1: (None, ranks[1] - 1)}
            return {axis: aligned(axis) for axis in range(rank - 2)} | matrices
        case PackedMatMul():
            return all_but([rank - 1])
        case Transpose(order=order):
            return {axis: (source,) for axis, source in enumerate(order)}
        case Slice(axis=axis, start=0, step=1, count=count) if count == shapes[0][axis]:
            return all_but(())
        case Slice(axis=axis) | Cumulative(axis=axis) | ArgSort(axis=axis):
            return all_but([axis])
        case Concat(axis=axis) | GatherElements(axis=axis):
            return all_but([axis], together=len(shapes))
        case ScatterElements(axis=axis):
            # Indices that are shorter than the data are not broadcast, but leave the rest alone.
            shorter = [i for i in range(rank) if shapes[0][i] != shapes[1][i]]
            return all_but([axis, *shorter], together=len(shapes))
        case Reduce(axes=axes) | Resample(axes=axes):
            return all_but(axes)
        case Pad(before=before, after=after):
            return all_but([i for i in range(rank) if (before[i], after[i]) != (0, 0)])
        case Filtering() | TreeEnsemble():
            return all_but(range(1, rank))
        case Pool():
            return all_but(range(2, rank))
        case Suppress():
            return all_but(range(1, rank), together=2)
        case Gather(axis=at):
            count = ranks[1]
            return (
                {axis: (axis, None) for axis in range(at)}
                | {at + axis: (None, axis) for axis in range(count)}
                | {axis: (axis - count + 1, None) for axis in range(at + count, rank)}
            )
        case GatherND(batch_axes=shared):
            count = ranks[1] - 1
            return (
                {axis: (axis, axis) for axis in range(shared)}
                | {axis: (None, axis) for axis in range(shared, count)}
                | {axis: (axis - rank + ranks[0], None) for axis in range(count, rank)}
            )
    return {}
