"""What kernels that put things in order share: integer keys, a heap and a radix sort."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.ir import I64, Dim
from plait.ops.reduce import highest

_DIGIT = 8
_BUCKETS = 1 << _DIGIT


def sort_key(k: Kernel, x: Expr) -> Expr:
    """Signed integers of x's size, in x's order. The zeros are equal, and NaNs are greatest."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    top = highest(signed)
    if x.dtype.kind == "f":
        bits = x.reinterpret(signed)
        return k.select(x.is_nan(), top, k.select(bits < 0, -(bits & top), bits))
    return x if x.dtype.kind == "i" else x.reinterpret(signed) + (-top - 1)


def scratch_words(k: Kernel, count: Dim) -> View:
    return View.words(k.scratch(2 * count).address)


class Entry(NamedTuple):
    """Ordered by key, and then by position."""

    key: Expr
    position: Expr

    def precedes(self, other: Entry) -> Expr:
        tied = self.key == other.key
        return (self.key < other.key) | (tied & (self.position < other.position))


class Entries:
    """Entries in scratch memory, which can be kept as a heap with the greatest first."""

    def __init__(self, k: Kernel, capacity: Dim) -> None:
        self._k = k
        self._words = scratch_words(k, 2 * capacity)

    def __getitem__(self, slot: Index) -> Entry:
        return Entry(self._words[2 * slot], self._words[2 * slot + 1])

    def __setitem__(self, slot: Index, entry: Entry) -> None:
        self._words[2 * slot], self._words[2 * slot + 1] = entry

    def heapify(self, size: Index) -> None:
        parents = size // 2
        for i in self._k.range(parents):
            self.sink(self[parents - 1 - i], parents - 1 - i, size)

    def pop(self, size: Index) -> Entry:
        """Take the greatest entry from a heap of `size`."""
        greatest = self[0]
        self.sink(self[size - 1], 0, size - 1)
        return greatest

    def sink(self, entry: Entry, slot: Index, size: Index) -> None:
        """Overwrite a slot of the heap, and move the new entry down to its place."""
        k = self._k
        hole, end = k.variable(slot), k.variable(size)
        for _ in k.as_long_as(lambda: 2 * hole.value + 1 < end.value):
            left = 2 * hole.value + 1
            right = k.minimum(left + 1, size - 1)
            child = k.select(self[left].precedes(self[right]), right, left)
            for sinks in k.branch(entry.precedes(self[child])):
                if sinks:
                    self[hole.value] = self[child]
                    hole.value = child
                else:
                    end.value = 0
        self[hole.value] = entry

    def radix_sort(self, size: Dim, key_bytes: int) -> Expr:
        """Sort the first `size` entries by key, stably, and give the slot at which they start.

        It needs as many slots again, and leaves nothing of the keys.
        """
        k = self._k
        starts, source = scratch_words(k, _BUCKETS), k.variable(0)
        for turn in k.range(key_bytes):
            # The last digit holds the sign.
            bias = k.select(k.lift(turn) == key_bytes - 1, _BUCKETS // 2, 0)
            for bucket in k.range(_BUCKETS):
                starts[bucket] = 0
            for i in k.range(size):
                starts[(self[source.value + i].key + bias) & (_BUCKETS - 1)] += 1
            total = k.variable(size - source.value)
            for bucket in k.range(_BUCKETS):
                starts[bucket], total.value = total.value, total.value + starts[bucket]
            for i in k.range(size):
                key, position = self[source.value + i]
                digit = (key + bias) & (_BUCKETS - 1)
                self[starts[digit]] = Entry(key >> _DIGIT, position)
                starts[digit] += 1
            source.value = size - source.value
        return source.value


def entry_of(k: Kernel, key: Expr, position: Index) -> Entry:
    return Entry(key.astype(I64), k.lift(position))
