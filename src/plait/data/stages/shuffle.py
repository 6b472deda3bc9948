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
        upcoming: list[tuple[Any, int]] = []
        last: State = start
        with Holding(scope) as holding:

            def read(most: int) -> None:
                nonlocal last
                for element, last in islice(source, most):  # noqa: B007
                    upcoming.append((element, size := size_of(element)))
                    holding.add(size)

            for number in count(first):
                read(self._size - len(upcoming))
                if not upcoming:
                    return
                window, end = _permuted(upcoming, f"{seed} {scope.epoch} {number}"), last
                upcoming.clear()
                for place in range(len(window)):
                    element, size = window.pop()
                    holding.add(-size)
                    if place >= given:
                        yield (
                            element,
                            (number, start, place + 1) if window else (number + 1, end, 0),
                        )
                        read(1 if window else 0)
                start, given = end, 0


def _permuted(elements: list[Any], seed: str) -> list[Any]:
    """Of Python's generator, only `random` is promised to stay the same in later versions."""
    draw = Random(seed).random
    return sorted(elements, key=lambda _: draw())
