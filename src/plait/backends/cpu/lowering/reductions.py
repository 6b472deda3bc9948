"""Lowers reductions."""

from __future__ import annotations

import math
from dataclasses import replace

from plait import ops
from plait.backends.cpu.kernels import reduce
from plait.backends.cpu.lowering.rules import lowers, native_types
from plait.backends.cpu.lowering.schedule import Schedule
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.tensor import Tensor, coalesce
from plait.ir import F32, dims
from plait.ops.reduce import ReduceProd

_LONG_ROW, _MANY_ROWS = 256, 8


@lowers(
    ops.ReduceSum, ReduceProd, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin, refusal=native_types
)
def reduction(site: Site, op: ops.Reduce, x: Tensor) -> Tensor:
    s, result = site.s, site.new(x.order)
    first: tuple[int, ...] = ()
    if isinstance(op, ops.ReduceMax | ops.ReduceMin) and site.value.type.size == 1:
        first = _row_axes(x)  # The whole would be one thread's work.
    elif isinstance(op, ops.ReduceMean) and x.dtype == F32:
        first = _line_axis(x, op.axes)  # Each thread then reads the lines that it has written.
    if first:
        shape = tuple(1 if axis in first else size for axis, size in enumerate(x.shape))
        _reduce(s, replace(op, axes=first), rows := s.new(x.dtype, shape, x.order), x)
        x = rows
    _reduce(s, op, result, x)
    return result


def _line_axis(x: Tensor, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The width, in the mean of a large image whose channels are last."""
    reduced = [axis for axis in x.order if axis in axes and x.shape[axis] != 1]
    is_large = dims.typical(dims.product(x.shape[axis] for axis in reduced)) >= _LONG_ROW
    return (reduced[-1],) if len(reduced) > 1 and is_large and x.order[-1] not in axes else ()


def _row_axes(x: Tensor) -> tuple[int, ...]:
    """The fewest innermost axes that make a long row, if that leaves many rows."""
    sizes = [dims.typical(x.shape[axis]) for axis in x.order]
    for first in reversed(range(x.rank)):
        if math.prod(sizes[first:]) >= _LONG_ROW:
            return tuple(x.order[first:]) if math.prod(sizes[:first]) >= _MANY_ROWS else ()
    return ()


def _reduce(s: Schedule, op: ops.Reduce, result: Tensor, x: Tensor) -> None:
    kept = [axis for axis in x.order if axis not in op.axes]
    reduced = [axis for axis in x.order if axis in op.axes]
    (x,) = coalesce([x.transposed(kept + reduced)], len(kept), x.rank)
    out, x = coalesce([result.transposed(kept), x], 0, len(kept))
    if x.strides[out.rank - 1] == 1:
        x = x.transposed([*range(out.rank, x.rank), *range(out.rank)])
        s.add(reduce.reduce_across, out, x, kind=type(op))
    else:
        s.add(reduce.reduce_along, out, x, kind=type(op))
