"""Shuffling, in windows that follow each other. So a state is a window's start, and stays small."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count, islice
from random import Random
from typing import Any

from plait.data.elements import size_of
from plait.data.settings import Cardinality
from plait.data.stage import Item, Stage, StageContext, State
from plait.data.stages.holding import Holding
from plait.support.errors import InputError
from plait.support.interrupts import reraise_interrupt


def unseeded_before_shard(label: str) -> InputError:
    return InputError(
        f"{label} gives each process another order, so the shards would lose some elements and "
        "repeat others: give shuffle the same seed in every process, or shard before it"
    )


class Shuffle(Stage):
    input: Stage
    ratio, rereads = 1, True

    def __init__(self, input: Stage, size: int, seed: int | None) -> None:
        self.input, self._size, self.seed = input, size, seed
        self.label = f"shuffle({size}, seed={seed})"

    @property
    def cardinality(self) -> Cardinality:
        return self.input.cardinality

    def accepts(self, identity: str, seed: int) -> bool:
        """The seed that an unseeded one drew gives its order again."""
        unseeded = Shuffle(self.input, self._size, None).identity()
        return identity == self.identity() or (identity, seed) == (unseeded, self.seed)

    def items(self, scope: StageContext, state: Any) -> Iterator[Item]:
        """The next window fills as this one empties, so the input never has to hurry."""
        first, start, given = state or (0, None, 0)
        source, seed = scope.input(start), self._seed_in(scope)
        upcoming: list[tuple[Any, int, State]] = []
        failures: list[Exception] = []
        with Holding(scope) as holding:

            def fill(length: int) -> None:
                try:
                    for element, after in islice(source, max(length - len(upcoming), 0)):
                        upcoming.append((element, size := size_of(element), after))
                        holding.add(size)
                except Exception as error:
                    reraise_interrupt(error)
                    failures.append(error)  # It belongs to a window that has not begun.

            for number in count(first):
                random = Random(f"{seed} {scope.epoch} {number}").random
                fill(self._size + (number == 0))
                if failures:
                    raise failures[0]
                if not (length := len(upcoming)):
                    return
                if length > self._size:
                    # The windows' edges move from epoch to epoch, unless one holds everything.
                    length = self._size - int(random() * self._size / 2)
                # Of Python's generator, only `random` is promised to stay as it is.
                window = sorted(upcoming[:length], key=lambda _: random())
                end = upcoming[length - 1][2]
                del upcoming[:length]
                for place in range(length):
                    element, size, _ = window.pop()
                    holding.add(-size)
                    if place >= given:
                        state = (number, start, place + 1) if window else (number + 1, end, 0)
                        yield element, state
                        fill(min(len(upcoming) + 1, self._size - len(window)))
                start, given = end, 0

    def _seed_in(self, scope: StageContext) -> int:
        """This refuses what `shard` cannot see beforehand: the datasets that functions return."""
        if self.seed is None:
            scope.node.is_unseeded = True
        if scope.is_sharded:
            if self.seed is None:
                raise unseeded_before_shard(self.label)
            # The order also depends on the position of the element that is being expanded.
            if any(node.is_unseeded for outer in scope.outer for node in outer.tree()):
                raise unseeded_before_shard(f"an unseeded shuffle around {self.label}")
        return scope.run.seed if self.seed is None else self.seed
