"""Makes a division of integers by zero an error, as it is in the runtimes that models come from."""

from __future__ import annotations

from plait.ir import I64, Value, elements
from plait.ir.faults import ZERO_DIVISOR
from plait.ops.builder import Builder
from plait.ops.elementwise import Equal
from plait.ops.generators import Extents
from plait.ops.indexing import Gather


def checked_divisor(b: Builder, y: Value) -> Value:
    if elements.kind(y.dtype) not in "iu" or (y.data is not None and y.data.all()):
        return y
    if isinstance(y.op, Extents):
        for size in y.op.elements:
            b.need.at_most(1, size * size, "a size is divided by zero")
        return y
    # Only an index can fail on data, so a zero looks beyond a table of one element.
    is_zero = b.cast(b.elementwise(Equal(), y, 0), I64)
    return y + b.apply(Gather(0), b.constant([0], y.dtype), is_zero * ZERO_DIVISOR)
