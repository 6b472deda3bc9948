"""Sums, products, means and extremes."""

from __future__ import annotations

from collections.abc import Callable

from plait import ops
from plait.backends.cpu.dsl import Expr, Kernel, View
from plait.ir import F64, Dim, DType, Op, dims
from plait.ops.reduce import ReduceProd, highest, lowest


class _Reduction:
    def __init__(self, k: Kernel, kind: type[Op], dtype: DType, count: Dim) -> None:
        self._k, self._dtype = k, dtype
        self._divisor = count if kind is ops.ReduceMean else None
        self.combine: Callable[[Expr, Expr], Expr]
        if kind is ops.ReduceMax:
            self.combine, self.identity, self.dtype = k.maximum, lowest(dtype), dtype
        elif kind is ops.ReduceMin:
            self.combine, self.identity, self.dtype = k.minimum, highest(dtype), dtype
        elif kind is ReduceProd:
            self.combine, self.identity = Expr.__mul__, 1
            self.dtype = F64 if dtype.kind == "f" else dtype
        else:
            # A float32 sum stops growing after 2**24 equal terms, and memory is the limit anyway.
            self.combine, self.identity = Expr.__add__, 0
            self.dtype = F64 if dtype.kind == "f" else dtype

    def finish(self, total: Expr) -> Expr:
        if self._divisor is not None:
            total /= self._k.lift(self._divisor).astype(total.dtype)
        return total.astype(self._dtype)


def reduce_along(k: Kernel, out: View, x: View, *, kind: type[Op]) -> None:
    """x is [*out.shape, *reduced], and vectors run along its last reduced axis."""
    reduced = x.shape[len(out.shape) :]
    reduction = _Reduction(k, kind, x.dtype, dims.product(reduced))
    for index in k.work(*out.shape, cycles=30 + dims.product(reduced) // 4, flops=x.shape):
        total = k.variable(k.splat(reduction.identity, reduction.dtype))
        for position, count in k.sweep(reduced):
            vector = x.at(*index).vector(*position, count=count).astype(reduction.dtype)
            total.value = reduction.combine(
                total.value, k.padded(vector, count, reduction.identity)
            )
        out[tuple(index)] = reduction.finish(k.across(total.value, reduction.combine))


def reduce_across(k: Kernel, out: View, x: View, *, kind: type[Op]) -> None:
    """x is [*reduced, *out.shape], and each lane reduces one element of the result."""
    *outer, width = out.shape
    reduced = x.shape[: -len(out.shape)]
    reduction = _Reduction(k, kind, x.dtype, dims.product(reduced))
    blocks = dims.ceil_div(width, k.lanes)
    for *index, block in k.work(*outer, blocks, cycles=8 * dims.product(reduced), flops=x.shape):
        column = block * k.lanes
        count = None if width % k.lanes == 0 else width - column
        total = k.variable(k.splat(reduction.identity, reduction.dtype))
        for position in k.indices(reduced):
            vector = x.vector(*position, *index, column, count=count).astype(reduction.dtype)
            total.value = reduction.combine(total.value, vector)
        out.store(*index, column, value=reduction.finish(total.value), count=count)
