"""Shapes for reductions."""

from __future__ import annotations

from plait import ops
from plait.backends.cpu.kernels import reduce
from plait.backends.cpu.shapes.rules import Site, native_types, shapes_for
from plait.backends.cpu.shapes.tensor import Tensor, coalesce
from plait.ops.reduce import ReduceProd


@shapes_for(
    ops.ReduceSum, ReduceProd, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin, refusal=native_types
)
def reduction(site: Site, op: ops.Reduce, x: Tensor) -> Tensor:
    s, result = site.s, site.new(x.order)
    kept = [axis for axis in x.order if axis not in op.axes]
    reduced = [axis for axis in x.order if axis in op.axes]
    (x,) = coalesce([x.transposed(kept + reduced)], len(kept), x.rank)
    out, x = coalesce([result.transposed(kept), x], 0, len(kept))
    if x.strides[out.rank - 1] == 1:
        x = x.transposed([*range(out.rank, x.rank), *range(out.rank)])
        s.add(reduce.reduce_across, out, x, kind=type(op))
    else:
        s.add(reduce.reduce_along, out, x, kind=type(op))
    return result
