"""Two ways to find the settings that a model likes best. Each starts from those in use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from plait.data.tuning.model import PerformanceModel

_MOST_STEPS = 40
_LEAST_GAIN = 1e-4
_FIRST_STEP = 0.2

Number = TypeVar("Number", int, float)


def hill_climb(model: PerformanceModel, start: Sequence[int]) -> list[int]:
    """Takes the best change of one stage's settings, until none is better."""
    choice = _within(model, start)
    cost = model.cost(choice)
    for _ in range(_MOST_STEPS):
        best = min(_neighbours(model, choice), key=model.cost, default=choice)
        if (lower := model.cost(best)) > cost - _LEAST_GAIN:
            break
        choice, cost = best, lower
    return choice


def _neighbours(model: PerformanceModel, choice: list[int]) -> Iterator[list[int]]:
    for place, (least, most) in enumerate(model.parameters):
        now = choice[place]
        steps = {
            least,
            now // 8,
            now // 2,
            now * 3 // 4,
            now - 1,
            now + 1,
            now * 5 // 4,
            2 * now + 1,
            4 * now + 4,
        }
        for value in {min(max(step, least), most) for step in steps} - {now}:
            yield (changed := _changed(choice, place, value))
            if place % 2 == 0 and (now == 0 or value < now):
                # A first thread may be of no use without room for a batch. And a buffer can hold
                # the elements that threads did.
                buffer = 4 * (choice[place + 1] + now) if now else 64
                yield _within(model, _changed(changed, place + 1, buffer))


def gradient_descent(model: PerformanceModel, start: Sequence[int]) -> list[int]:
    """Follows the slopes in the logarithms of real values, and then rounds.

    The slopes differ by orders of magnitude, so each value has a step of its own, which grows while
    its slope keeps its sign (Rprop). No slope leads to zero threads, so that is tried afterwards.
    """
    point = list(map(float, _within(model, [max(n, 1) for n in start])))
    steps, slopes = [_FIRST_STEP] * len(point), [0.0] * len(point)
    best = _within(model, start)
    for _ in range(_MOST_STEPS):
        cost, before = model.cost(point), point.copy()
        for place, (least, most) in enumerate(model.parameters):
            if least == most:
                continue
            slope = model.cost(_changed(before, place, before[place] * 1.001)) - cost
            steps[place] = min(steps[place] * (1.3 if slope * slopes[place] >= 0 else 0.5), 1)
            moved = before[place] * math.exp(-math.copysign(steps[place], slope))
            point[place], slopes[place] = min(max(moved, least, 1), most), slope
        best = min(best, list(map(round, point)), key=model.cost)
        if all(math.isclose(a, b, rel_tol=0.01) for a, b in zip(before, point, strict=True)):
            break
    for place, (least, _) in enumerate(model.parameters):
        best = min(best, _changed(best, place, least), key=model.cost)
    return best


def _changed(choice: list[Number], place: int, value: Number) -> list[Number]:
    changed = choice.copy()
    changed[place] = value
    return changed


def _within(model: PerformanceModel, choice: Sequence[int]) -> list[int]:
    pairs = zip(choice, model.parameters, strict=True)
    return [min(max(value, least), most) for value, (least, most) in pairs]


OPTIMISERS: dict[str, Callable[[PerformanceModel, Sequence[int]], list[int]]] = {
    optimiser.__name__: optimiser for optimiser in (hill_climb, gradient_descent)
}
