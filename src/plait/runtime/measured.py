"""`placement="measured"`: keeps the winners of trials, in memory and in the cache folder."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from plait.backends.watch import Watch
from plait.errors import warn
from plait.hardware import cpu_name
from plait.ir import show
from plait.runtime import disk
from plait.runtime.machine import Routine
from plait.runtime.sizes import Symbols
from plait.runtime.trace import Span
from plait.runtime.trial import MIXED, Choices, Timings, Trial


class _Decision(NamedTuple):
    elements: int  # Of the inputs that it was made for.
    timings: Timings
    routine: Routine


class Measured:
    """Decides at the first call and at each warm-up. Other calls follow the nearest in size."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._decisions: dict[Hashable, _Decision] = {}
        self._deciding = threading.Lock()

    def run(self, inputs: Sequence[Any], symbols: Symbols, watch: Watch) -> list[Any]:
        if not self._decisions and watch.is_armed:
            return self._unmeasured.run(inputs, symbols, watch)
        if not self._decisions:
            with self._deciding:
                if not self._decisions:
                    self._decide(inputs, symbols, watch)
        decision = self._nearest(inputs)
        if isinstance(watch.probe, Span):
            watch.probe.race, watch.probe.winner = decision.timings.race, decision.timings.winner
        return decision.routine.run(inputs, symbols, watch)

    def warm_up(self, inputs: Sequence[Any], symbols: Symbols, watch: Watch) -> None:
        with self._deciding:
            if known := self._decisions.get(_signature(inputs)):
                known.routine.warm_up(inputs, symbols, watch)
            else:
                self._decide(inputs, symbols, watch)

    @cached_property
    def _unmeasured(self) -> Routine:
        warn("a trial would outlast a timeout, so until `warmup` the placement is by priority")
        return self._choices.build(self._choices.policy, None)

    def _nearest(self, inputs: Sequence[Any]) -> _Decision:
        first, *others = self._decisions.values()
        if not others:
            return first
        return self._decisions.get(_signature(inputs)) or min(
            first, *others, key=lambda each: abs(math.log(each.elements / _elements(inputs)))
        )

    def _decide(self, inputs: Sequence[Any], symbols: Symbols, watch: Watch) -> None:
        kept = {each.timings.winning_plan: each.routine for each in self._decisions.values()}
        trial = Trial(self._choices, kept, inputs, symbols, watch)
        folder = self._choices.options.cache_dir
        path = folder / "timings" / f"{self._key(inputs)}.json" if folder else None
        if not (timings := self._if_sound(path and disk.read_json(path))):
            timings = trial.measure()
            if path and self._if_sound(asdict(timings)):
                disk.write_json(path, asdict(timings))
        decision = _Decision(_elements(inputs), timings, trial.winner(timings))
        # A new dict, since other threads may be reading the old one.
        self._decisions = {**self._decisions, _signature(inputs): decision}

    def _key(self, inputs: Sequence[Any]) -> str:
        choices, options = self._choices, self._choices.options
        # The weights' values do not affect the time, and nor do the numbers of fresh symbols.
        text = re.sub(r"#\d+", "#", show(choices.graph))
        versions = [(backend.name, backend.version) for backend in choices.policy.named]
        settings = options.threads, options.executor, sorted(options.pin.items())
        return disk.key_of(text, _signature(inputs), versions, settings, cpu_name())

    def _if_sound(self, content: Any) -> Timings | None:
        try:
            timings = Timings(**content)
            # A backend that was left out has been warned of, and may work the next time.
            raced = timings.race.keys() - {MIXED}
            named = set(timings.schedule) - {None}
            fits = len(timings.schedule) == len(timings.pieces) == len(self._choices.pieces)
            times = (t for each in (timings.race, *timings.pieces) for t in each.values())
            sound = fits and named <= raced == self._choices.backends.keys() and min(times) > 0
        except (TypeError, ValueError, AttributeError):
            return None
        return timings if sound else None


def _signature(inputs: Sequence[Any]) -> Hashable:
    return tuple(x.shape if isinstance(x, np.ndarray) else None for x in inputs)


def _elements(inputs: Sequence[Any]) -> int:
    return 1 + sum(x.size for x in inputs if isinstance(x, np.ndarray))
