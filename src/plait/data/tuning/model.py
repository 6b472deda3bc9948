"""Predicts a pipeline's time for each output, from its stages' costs and any choice of settings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

# What it costs to pass an element between threads, and to wake one. All of that holds the GIL.
_HAND_OVER_SECONDS, _WAKING_SECONDS = 15e-6, 60e-6
# The share of their time that threads with no buffer lose, as they wait behind a slower element.
_BLOCKED_SHARE = 0.3
# What doubling a stage's threads, or all the elements that it holds, must save of the time.
_PRICE_OF_THREADS, _PRICE_OF_BUFFER = 0.01, 0.004
# How sharply the time levels off at what the cores or the GIL allow. A gentle bend leaves slack.
_SHARPNESS = 4

# A value for each parameter. Optimisers may ask about fractions.
Choice: TypeAlias = Sequence[float]


class Parameter(NamedTuple):
    least: int
    most: int


@dataclass(frozen=True)
class Costs:
    """Of a stage, for each element that it makes."""

    seconds: float
    cpu: float
    gil: float  # The part of `cpu` that is known to hold the GIL.
    size: float
    # Each with the number of its elements that go into one. The inner ones are read in parallel.
    inputs: Sequence[tuple[float, Costs]] = ()
    inner: Sequence[tuple[float, Costs]] = ()
    # Where among the parameters its threads are, followed by its buffer, if it can be asynchronous.
    slot: int | None = None

    def all(self, times: float = 1) -> Iterator[tuple[float, Costs]]:
        """Each stage, with the number of its elements in one of this one's."""
        yield times, self
        for ratio, child in (*self.inputs, *self.inner):
            yield from child.all(times * ratio)

    def delay(self, choice: Choice, pause: float, burst: float = 1) -> float:
        """How long a consumer waits for an element, if it takes `burst` at once and then pauses.

        The `pause` is for each element.
        """
        threads, buffer = (0, 0) if self.slot is None else choice[self.slot : self.slot + 2]
        if not threads:
            return self.seconds + sum(
                ratio * child.delay(choice, (pause + self.seconds) / ratio, burst * ratio)
                for ratio, child in (*self.inputs, *self.inner)
            )
        work = self.seconds + sum(
            r * child.delay(choice, self.seconds / r) for r, child in self.inner
        )
        blocking = 1 + _BLOCKED_SHARE * (threads - 1) / (threads + buffer)
        own = (work + _hand_over(buffer)) * blocking / threads
        period = own + sum(r * child.delay(choice, own / r, r) for r, child in self.inputs)
        return wait_at_buffer(period, pause, (threads + buffer) / max(burst, 1))


def _hand_over(buffer: float) -> float:
    """One end sleeps about once for each fill of the buffer."""
    return _HAND_OVER_SECONDS + _WAKING_SECONDS / (1 + buffer)


def wait_at_buffer(producer: float, consumer: float, capacity: float) -> float:
    """The consumer's mean wait in an M/M/1/K queue, from the two ends' seconds for an element."""
    load = consumer / producer
    if math.isclose(load, 1, abs_tol=1e-6):
        return producer / (capacity + 1)
    growth = math.exp(min((capacity + 1) * math.log(load), 700)) if load else 0
    return producer * (1 - load) / (1 - growth)


class Limits(NamedTuple):
    cores: float
    cpu_budget: float
    ram_budget: float


class PerformanceModel:
    def __init__(
        self,
        root: Costs,
        consumer: Costs,
        parameters: Sequence[Parameter],
        limits: Limits,
    ) -> None:
        self._root, self._consumer = root, consumer
        self.parameters, self._limits = parameters, limits
        stages = list(root.all())
        self._cpu = sum(times * stage.cpu for times, stage in stages)
        self._gil = sum(times * stage.gil for times, stage in stages)
        self._tunable = [(times, s.size, s.slot) for times, s in stages if s.slot is not None]

    def seconds(self, choice: Choice) -> float:
        """From one output to the next."""
        hand_overs = sum(
            times * _hand_over(choice[slot + 1]) for times, _, slot in self._tunable if choice[slot]
        )
        pause = self._consumer.seconds
        unhindered = pause + self._root.delay(choice, pause)
        on_cores = (self._cpu + hand_overs + self._consumer.cpu) / self._limits.cores
        terms = unhindered, on_cores, self._gil + hand_overs
        return float(sum(term**_SHARPNESS for term in terms) ** (1 / _SHARPNESS)) + 1e-9

    def cost(self, choice: Choice) -> float:
        """What optimisers minimise: the logarithm of the time, with prices for what it takes."""
        seconds, (cores, cpu_budget, ram_budget) = self.seconds(choice), self._limits
        cost, held = math.log(seconds), 0.0
        for _, size, slot in self._tunable:
            threads, buffer = choice[slot : slot + 2]
            cost += _PRICE_OF_THREADS * math.log2(1 + threads)
            cost += _PRICE_OF_BUFFER * math.log2(1 + threads + buffer)
            held += size * (threads + buffer) if threads else 0
        # Going over a budget costs twice what it could gain. The cores enforce their own limit.
        overuses = held / ram_budget, self._cpu / seconds / cpu_budget * (cpu_budget < cores)
        return cost + 2 * sum(math.log(overuse) for overuse in overuses if overuse > 1)
