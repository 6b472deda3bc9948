"""The stages that join elements into batches, or take batches apart."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from plait.data import elements
from plait.data.settings import Cardinality
from plait.data.stage import Item, Stage, StageContext, State, position
from plait.data.stages.function import Function, outline
from plait.data.stages.holding import Holding
from plait.support.errors import InputError

# A bucket leaves unfilled once this many times all the buckets' worth of elements have passed it.
_PATIENCE = 8


def pad(batch: Sequence[Any], fill: Any) -> Any:
    """`fill` is one value, or a tuple or dict of them in the elements' structure."""
    if not isinstance(fill, tuple | dict):
        return elements.combine(partial(elements.padded, fill=fill), batch)
    columns = elements.combine(list, batch)
    if isinstance(fill, dict) and isinstance(columns, dict) and fill.keys() <= columns.keys():
        return {key: pad([each[key] for each in batch], fill.get(key, 0)) for key in columns}
    if isinstance(fill, tuple) and isinstance(columns, tuple) and len(fill) == len(columns):
        return tuple(pad([each[i] for each in batch], part) for i, part in enumerate(fill))
    raise InputError(f"pad_value {fill!r} does not have the elements' structure")


def _plain(fill: Any) -> Any:
    """A copy, with a dict for each mapping."""
    return elements.map_leaves(lambda leaf: leaf, fill)


class Batch(Stage):
    input: Stage

    def __init__(self, input: Stage, size: int, drop_remainder: bool) -> None:
        self.input, self.ratio, self._size = input, size, size
        self._least = size if drop_remainder else 1
        self.label = f"batch({size}{', drop_remainder' * drop_remainder})"

    @property
    def cardinality(self) -> Cardinality:
        known = self.input.cardinality
        return (known - self._least) // self._size + 1 if isinstance(known, int) else known

    def items(self, scope: StageContext, state: State) -> Iterator[Item]:
        source = scope.input(state)
        while len(items := list(islice(source, self._size))) >= self._least:
            batch, state = self._join([element for element, _ in items]), items[-1][1]
            del items
            yield batch, state

    def _join(self, batch: Sequence[Any]) -> Any:
        return elements.combine(elements.stacked, batch)


class PaddedBatch(Batch):
    def __init__(self, input: Stage, size: int, drop_remainder: bool, fill: Any) -> None:
        super().__init__(input, size, drop_remainder)
        self._fill, self.label = _plain(fill), f"padded_{self.label}"

    def identity(self) -> str:
        return f"{self.label} with {outline(self._fill)}"

    def _join(self, batch: Sequence[Any]) -> Any:
        return pad(batch, self._fill)


class _Bucket(NamedTuple):
    before: State  # The input's, before its first element.
    elements: list[Any]


class BucketByLength(Stage):
    """A state is where each unfilled bucket began, and the input's state before the oldest."""

    rereads = True

    def __init__(
        self,
        input: Stage,
        length: Callable[[Any], int],
        boundaries: Sequence[int],
        sizes: Sequence[int],
        fill: Any,
    ) -> None:
        self.input, self._length, self._fill = input, Function(length), _plain(fill)
        self._boundaries, self._sizes = boundaries, sizes
        self.label = f"bucket_by_length({self._length.name})"

    def identity(self) -> str:
        return f"{self.label} at {self._boundaries} in {self._sizes} with {outline(self._fill)}"

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        last, seen, pairs = state or (None, 0, ())
        starts, patience = dict(pairs), _PATIENCE * sum(self._sizes)
        buckets: dict[int, _Bucket] = {}  # The oldest comes first.

        def emitted(number: int) -> Item:
            batch = buckets.pop(number).elements
            holding.add(-elements.size_of(batch))
            oldest = next(iter(buckets.values())).before if buckets else last
            pairs = [(number, position(bucket.before)) for number, bucket in buckets.items()]
            return pad(batch, self._fill), (oldest, position(last), pairs)

        with Holding(scope) as holding:
            for item in scope.input(last):
                number = bisect_left(self._boundaries, self.call(self._length.call, item))
                index, before, last = position(last), last, item[1]
                if index >= starts.get(number, seen):
                    buckets.setdefault(number, _Bucket(before, [])).elements.append(item[0])
                    holding.add(elements.size_of(item[0]))
                if index + 1 < seen:
                    continue
                starts = {}
                if number in buckets and len(buckets[number].elements) == self._sizes[number]:
                    yield emitted(number)
                oldest = next(iter(buckets), None)
                if oldest is not None and index - position(buckets[oldest].before) >= patience:
                    yield emitted(oldest)
            while buckets:
                yield emitted(next(iter(buckets)))


class Unbatch(Stage):
    label, rereads = "unbatch", True

    def __init__(self, input: Stage) -> None:
        self.input = input

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        before, given = state or (None, 0)
        for item in scope.input(before):
            (batch, after), count = item, self.call(_row_count, item)
            for row in range(given, count):
                element = elements.map_leaves(itemgetter(row), batch)
                yield element, (before, row + 1) if row + 1 < count else (after, 0)
            before, given = after, 0


def _row_count(batch: Any) -> int:
    counts = {
        len(leaf) if isinstance(leaf, list) or getattr(leaf, "ndim", None) else None
        for leaf in elements.leaves(batch)
    }
    if len(counts) != 1 or (count := counts.copy().pop()) is None:
        raise InputError(f"unbatch needs arrays of one length, found the lengths {list(counts)}")
    return count
