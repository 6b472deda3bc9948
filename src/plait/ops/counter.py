"""Slices that move with a loop's counter, as in `x[i : i + 1]`.

A slice is cut short at the end of its axis, so data decides its size, and that would keep the loop
on the host. But such a slice is whole for a number of iterations that is known beforehand. A loop
that runs no longer can gather a fixed size, and only one that does needs the general form.
"""

from __future__ import annotations

from plait.ir import I64, Value
from plait.ops.builder import Builder
from plait.ops.elementwise import Add, Mul
from plait.ops.generators import Iota
from plait.ops.indexing import Gather
from plait.ops.movement import Reshape


def slice_at_counter(b: Builder, x: Value, axis: int, start: Value, end: Value) -> Value | None:
    counter = b.counter
    if counter is None or not (b.is_outer(x) or x.data is not None):
        return None
    first, last = _affine(start, counter.value), _affine(end, counter.value)
    if first is None or last is None:
        return None
    (pace, offset), (end_pace, end_offset) = first, last
    if not (pace == end_pace > 0 and 0 <= offset < end_offset < 2**31):
        return None
    counter.safe_iterations.append((x.shape[axis] - end_offset) // pace + 1)
    positions = b.apply(Iota(end_offset - offset)) + b.reshape(start, ())
    return b.apply(Gather(axis), x, positions)


def _affine(value: Value, counter: Value, depth: int = 10) -> tuple[int, int] | None:
    """The pace and the offset, if at most `depth` steps make the value pace * counter + offset."""
    if value is counter:
        return 1, 0
    if value.dtype != I64 or value.type.size != 1:
        return None
    if value.scalar is not None:
        return 0, int(value.scalar)
    if not depth or value.node is None or not isinstance(value.op, Reshape | Add | Mul):
        return None
    match value.op, [_affine(operand, counter, depth - 1) for operand in value.node.inputs]:
        case Reshape(), [only]:
            return only
        case Add(), [(p, m), (q, n)]:
            return p + q, m + n
        case Mul(), [(p, m), (q, n)] if p * q == 0:
            return p * n + q * m, m * n
    return None
