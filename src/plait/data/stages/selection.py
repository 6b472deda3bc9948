"""The stages that choose among their input's elements, or repeat them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from plait.data.settings import INFINITE, Cardinality
from plait.data.stage import Item, Stage, StageContext, State, position
from plait.data.stages.function import Function
from plait.data.stages.shuffle import Shuffle, unseeded_before_shard


class Filter(Stage):
    def __init__(self, input: Stage, predicate: Callable[[Any], object]) -> None:
        self.input, self._predicate = input, Function(predicate)
        self.label = f"filter({self._predicate.name})"

    def items(self, scope: StageContext, state: State) -> Iterator[Item]:
        predicate = self._predicate.call
        return (item for item in scope.input(state) if self.call(predicate, item))


class Take(Stage):
    input: Stage
    ratio = 1

    def __init__(self, input: Stage, count: int) -> None:
        self.input, self._count, self.label = input, count, f"take({count})"

    @property
    def cardinality(self) -> Cardinality:
        known = self.input.cardinality if self._count else 0
        return None if known is None else min(known, self._count)

    def items(self, scope: StageContext, state: State) -> Iterator[Item]:
        return itertools.islice(scope.input(state), self._count - position(state))


class Skip(Stage):
    input: Stage

    def __init__(self, input: Stage, count: int) -> None:
        self.input, self._count, self.label = input, count, f"skip({count})"

    @property
    def cardinality(self) -> Cardinality:
        return None if (known := self.input.cardinality) is None else max(known - self._count, 0)

    def items(self, scope: StageContext, state: State) -> Iterator[Item]:
        return itertools.islice(scope.input(state), 0 if state else self._count, None)


class Shard(Stage):
    input: Stage
    rereads = True  # The other shards do.

    def __init__(self, input: Stage, count: int, index: int) -> None:
        self.input, self.ratio, self._count, self._index = input, count, count, index
        self.label = f"shard({count}, {index})"
        for stage in input.chain():
            if count > 1 and isinstance(stage, Shuffle) and stage.seed is None:
                raise unseeded_before_shard(stage.label)

    @property
    def cardinality(self) -> Cardinality:
        known = self.input.cardinality
        return len(range(self._index, known, self._count)) if isinstance(known, int) else known

    def items(self, scope: StageContext, state: State) -> Iterator[Item]:
        first = (self._index - position(state)) % self._count
        source = scope.input(state, is_sharded=scope.is_sharded or self._count > 1)
        return itertools.islice(source, first, None, self._count)


class Repeat(Stage):
    input: Stage
    ratio = 1

    def __init__(self, input: Stage, count: int | None) -> None:
        self.input, self._count = input, count
        self.label = f"repeat({'' if count is None else count})"

    @property
    def cardinality(self) -> Cardinality:
        known = self.input.cardinality
        if 0 in (known, self._count):
            return 0
        return None if known is None else known * (self._count or INFINITE)

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        first, inner = state or (0, None)
        for epoch in itertools.count(first) if self._count is None else range(first, self._count):
            is_empty = inner is None
            for element, after in scope.input(inner, epoch=(*scope.epoch, epoch)):
                is_empty = False
                yield element, (epoch, after)
            if is_empty and self._count is None:
                return
            inner = None
