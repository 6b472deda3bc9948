"""Exact arithmetic on quantised tensors: int8 products, and of fixed-point numbers.

A product's decomposition runs in float32, over so few terms at a time that no sum is rounded. So
every backend can run one, and gives the same integers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from operator import add

from plait.ir import F32, F64, I32, I64, Dim, Value, dims
from plait.ops.builder import Builder
from plait.ops.composites import Composite
from plait.ops.elementwise import Shift
from plait.ops.movement import Pad, Slice
from plait.ops.reduce import ReduceSum
from plait.ops.window import Conv

# A byte less its zero point is at most 255 in size, and float32 holds integers up to 2**24.
EXACT_TERMS = 256


class IntegerProduct(Composite):
    """Of two tensors of int8 or uint8, each less its zero point, in int32.

    The inputs are the two tensors, and then their zero points, which broadcast against them.
    """

    kinds = "iu"


class IntegerMatMul(IntegerProduct):
    def decompose(self, b: Builder, x: Value, y: Value, x_zero: Value, y_zero: Value) -> Value:
        x, y = _centred(b, x, x_zero), _centred(b, y, y_zero)
        b.need.that(min(x.rank, y.rank) >= 2, f"expected matrices, found {x.type} and {y.type}")
        complaint = "the inner sizes of a product differ: {} and {}"
        depth = b.need.equal(x.shape[-1], y.shape[-2], complaint)
        if dims.at_most(depth, EXACT_TERMS):
            return b.cast(x @ y, I32)
        size = EXACT_TERMS
        if isinstance(depth, int):  # Even blocks need the least padding.
            size = math.ceil(depth / math.ceil(depth / size))
        rows, blocks = x.rank - 2, x.rank - 1
        left = in_blocks(b, x, blocks, size, depth)
        left = b.transpose(left, (*range(rows), blocks, rows, x.rank))
        parts = b.cast(left @ in_blocks(b, y, y.rank - 2, size, depth), I32)
        total = b.apply(ReduceSum((parts.rank - 3,)), parts)
        return b.reshape(total, total.shape[:-3] + total.shape[-2:])


@dataclass(frozen=True)
class IntegerConv(IntegerProduct):
    """The padding holds the zero point, and so adds nothing."""

    conv: Conv

    def decompose(
        self, b: Builder, x: Value, filters: Value, x_zero: Value, filter_zero: Value
    ) -> Value:
        def convolve(x: Value, filters: Value) -> Value:
            return b.cast(b.apply(self.conv, x, filters), I32)

        b.need.that(x.rank == filters.rank > 2, f"{filters.type} are not filters for {x.type}")
        x, filters = _centred(b, x, x_zero), _centred(b, filters, filter_zero)
        channels, taps = filters.shape[1], dims.product(filters.shape[2:])
        if dims.at_most(channels * taps, EXACT_TERMS):
            return convolve(x, filters)
        if not (isinstance(channels, int) and isinstance(taps, int)) or taps > EXACT_TERMS:
            return convolve(b.cast(x, F64), b.cast(filters, F64))

        (batch, _, *space), groups = x.shape, self.conv.groups
        b.need.equal(groups * channels, x.shape[1], "expected {} channels, found {}")
        grouped, step = b.reshape(x, (batch, groups, channels, *space)), EXACT_TERMS // taps

        def from_channel(start: int) -> Value:
            count = min(step, channels - start)
            part = b.apply(Slice(2, start, count), grouped)
            merged = b.reshape(part, (batch, groups * count, *space))
            return convolve(merged, b.apply(Slice(1, start, count), filters))

        return reduce(add, map(from_channel, range(0, channels, step)))


class FixedMul(Composite):
    """x * y / 2**31 in int32, with ties upwards. The square of the lowest int32 wraps around."""

    kinds = "i"

    def decompose(self, b: Builder, x: Value, y: Value) -> Value:
        b.need.that(x.dtype == y.dtype == I32, f"expected int32, found {x.dtype} and {y.dtype}")
        product = b.cast(x, I64) * b.cast(y, I64) + (1 << 30)
        return b.cast(b.elementwise(Shift(left=False), product, 31), I32)


def in_blocks(b: Builder, x: Value, axis: int, size: int, length: Dim | None = None) -> Value:
    """Split an axis into blocks and their elements. Zeros fill up the last block."""
    count = dims.ceil_div(x.shape[axis] if length is None else length, size)
    missing = tuple(count * size - n if i == axis else 0 for i, n in enumerate(x.shape))
    padded = b.apply(Pad((0,) * x.rank, missing), x, b.constant(0, x.dtype))
    return b.reshape(padded, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))


def _centred(b: Builder, x: Value, zero: Value) -> Value:
    """Int8 or uint8 less its zero point, as floats."""
    b.need.that(x.dtype.char in "bB", f"expected int8 or uint8 elements, found {x.dtype}")
    b.need.that(zero.dtype == x.dtype, f"expected a zero point of {x.dtype}, found {zero.dtype}")
    return b.reshape(b.cast(x, F32) - b.cast(zero, F32), x.shape)
