"""Shuffling, in windows that follow each other. So a state is a window's start, and stays small."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count, islice
from random import Random
from typing import Any

from plait.data.elements import size_of
from plait.data.settings import Cardinality
from plait.data.stage import Item, Scope, Stage, State
from plait.data.stages.holding import Holding


class Shuffle(Stage):
    input: Stage
    ratio, rereads = 1, True

    def __init__(self, input: Stage, size: int, seed: int | None) -> None:
        self.input, self._size, self._seed = input, size, seed
        self.label = f"shuffle({size}, seed={seed})"

    @property
    def cardinality(self) -> Cardinality:
        return self.input.cardinality

    def items(self, scope: Scope, state: Any) -> Iterator[Item]:
        """The next window fills as this one empties, so the input never has to hurry."""
        first, start, given = state or (0, None, 0)
        source, seed = scope.input(start), scope.run.seed if self._seed is None else self._seed
        upcoming: list[tuple[Any, int, State]] = []
        failures: list[Exception] = []
        with Holding(scope) as holding:

            def fill(length: int) -> None:
                try:
                    for element, after in islice(source, max(length - len(upcoming), 0)):
                        upcoming.append((element, size := size_of(element), after))
                        holding.add(size)
                except Exception as error:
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
                window, end = (
                    sorted(upcoming[:length], key=lambda _: random()),
                    upcoming[length - 1][2],
                )
                del upcoming[:length]
                for place in range(length):
                    element, size, _ = window.pop()
                    holding.add(-size)
                    if place >= given:
                        yield (
                            element,
                            (number, start, place + 1) if window else (number + 1, end, 0),
                        )
                        fill(min(len(upcoming) + 1, self._size - len(window)))
                start, given = end, 0
