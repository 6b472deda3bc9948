"""Kernels that find positions. Those along an axis take [..., axis, width]."""

from __future__ import annotations

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.backends.cpu.kernels.sorting import Entries, entry_of, sort_key
from plait.ir import I64, dims
from plait.ops.selection import ArgExtreme

# A heap beats a radix sort on rows this short, and where it keeps at most one element in so many.
_SHORT_ROW = 64
_HEAP_SHARE = 32


class _Leaders:
    """In each lane, the best element so far and its position."""

    def __init__(self, k: Kernel, op: ArgExtreme, first: Expr) -> None:
        self._k, self._op = k, op
        self.best, self.place = k.variable(first), k.variable(k.splat(0, I64))

    def offer(self, x: Expr, place: Index, valid: Expr | None = None) -> None:
        k, op, best = self._k, self._op, self.best.value
        high, low = (x, best) if op.greatest else (best, x)
        wins = high >= low if op.last else high > low
        if x.dtype.kind == "f":
            wins |= x.is_nan() if op.last else x.is_nan() & ~best.is_nan()
        wins = wins if valid is None else wins & valid
        self.best.value = k.select(wins, x, best)
        self.place.value = k.select(wins, place, self.place.value)

    def winner(self, length: Index) -> Expr:
        """The position of the best of all lanes."""
        k, op, best = self._k, self._op, self.best.value
        tied = best.is_nan() | (best == k.across(best, k.maximum if op.greatest else k.minimum))
        places = k.select(tied, self.place.value, 0 if op.last else length)
        return k.across(places, k.maximum if op.last else k.minimum)


def arg_extreme_along(k: Kernel, out: View, x: View, *, op: ArgExtreme) -> None:
    """x is [..., axis], and out is [..., 1]."""
    *outer, length = x.shape
    for index in k.work(*outer, cycles=40 + length // 2):
        row = x.at(*index)
        leaders = _Leaders(k, op, k.splat(row[0]))
        for i, count in k.vectors(length):
            valid = None if count is None else k.first_lanes(count)
            leaders.offer(row.vector(i, count=count), k.lane_numbers(I64) + i, valid)
        out[*index, 0] = leaders.winner(length)


def arg_extreme_across(k: Kernel, out: View, x: View, *, op: ArgExtreme) -> None:
    *outer, length, width = x.shape
    for *index, block in k.work(*outer, dims.ceil_div(width, k.lanes), cycles=8 * length + 8):
        column = block * k.lanes
        count = None if width % k.lanes == 0 else k.minimum(width - column, k.lanes)
        leaders = _Leaders(k, op, x.vector(*index, 0, column, count=count))
        for i in k.range(1, length):
            leaders.offer(x.vector(*index, i, column, count=count), i)
        out.store(*index, 0, column, value=leaders.place.value, count=count)


def _suits_heap(count: int, length: int) -> int:
    return int(length <= _SHORT_ROW or count * _HEAP_SHARE <= length)


def arg_sort(k: Kernel, out: View, x: View, *, descending: bool) -> None:
    """x is [..., axis], and out is [..., count]."""
    (*outer, length), count = x.shape, out.shape[-1]
    by_heap = dims.call(_suits_heap, count, length)
    entries = Entries(k, by_heap * count + (1 - by_heap) * 2 * length)

    def key_of(element: Expr) -> Expr:
        return ~sort_key(k, element) if descending else sort_key(k, element)

    def select(chosen: View, row: View) -> None:
        """The heap holds the first `count` so far, with the last of them on top."""
        entries.heapify(count)
        for start, lanes in k.vectors(count, length):
            keys = key_of(row.vector(start, count=lanes))
            # Most vectors hold nothing that could enter.
            with k.when(k.across(keys, k.minimum).astype(I64) < entries[0].key):
                for i in k.range(start, start + (k.lanes if lanes is None else lanes)):
                    entry = entry_of(k, key_of(row[i]), i)
                    with k.when(entry.key < entries[0].key):
                        entries.sink(entry, 0, count)
        for i in k.range(count):
            chosen[count - 1 - i] = entries.pop(count - i).position

    for index in k.work(*outer, cycles=length + 100 * count + 8):
        chosen, row = out.at(*index), x.at(*index)
        for i in k.range(by_heap * count + (1 - by_heap) * length):
            entries[i] = entry_of(k, key_of(row[i]), i)
        for uses_heap in k.branch(by_heap > 0 if isinstance(by_heap, int) else k.lift(by_heap) > 0):
            if uses_heap:
                select(chosen, row)
                continue
            first = entries.radix_sort(length, x.dtype.itemsize)
            for i in k.range(count):
                chosen[i] = entries[first + i].position


def nonzero(k: Kernel, out: View, x: View) -> None:
    (count,), (length,) = out.shape, x.shape
    for _ in k.work(1, cycles=length + 1):
        found = k.variable(0)
        for start, lanes in k.vectors(length):
            with k.when(k.across(x.vector(start, count=lanes), Expr.__or__)):
                i, end = k.variable(start), start + (k.lanes if lanes is None else lanes)
                # Every position is written, and only a true one is kept: nothing to mispredict.
                for _ in k.as_long_as(lambda: (i.value < end) & (found.value < count)):  # noqa: B023
                    out[found.value] = i.value
                    found.value += x[i.value].astype(I64)
                    i.value += 1
