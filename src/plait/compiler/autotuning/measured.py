"""`placement="measured"`: keeps the winners of trials, in memory and in the cache folder."""

from __future__ import annotations

import math
import os
import re
import threading
from collections.abc import Collection, Hashable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from plait.compiler.autotuning.trial import Choices, Timings, Trial
from plait.ir import show
from plait.runtime.sizes import Symbols
from plait.runtime.vm.routine import Routine
from plait.runtime.vm.trace import Span
from plait.support.cache_folder import Folder, key_of
from plait.support.call_context import CallContext
from plait.support.code_digest import code_digest
from plait.support.errors import warn
from plait.support.hardware import cpu_name


class _Decision(NamedTuple):
    elements: int  # Of the inputs that it was made for.
    timings: Timings
    routine: Routine


class Measured:
    """Decides at the first call and at each warm-up. Other calls follow the nearest in size."""

    may_share, updates_in_place = True, False
    uploaded: Collection[int] = ()

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._decisions: dict[Hashable, _Decision] = {}
        self._locks: dict[int, threading.Lock] = {}

    @property
    def _deciding(self) -> threading.Lock:
        """A forked child has none of the threads that held its parent's lock."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def run(
        self,
        inputs: Sequence[Any],
        symbols: Symbols,
        context: CallContext,
        into: Sequence[Any] = (),
    ) -> list[Any]:
        if not self._decisions and context.has_timeout:
            return self._unmeasured.run(inputs, symbols, context, into)
        if not self._decisions:
            with self._deciding:
                if not self._decisions:
                    self._decide(inputs, symbols, context)
        _, timings, routine = self._nearest(inputs)
        if isinstance(context.probe, Span):
            context.probe.race, context.probe.winner = timings.race, timings.winner
        return routine.run(inputs, symbols, context, into)

    def warm_up(self, inputs: Sequence[Any], symbols: Symbols, context: CallContext) -> None:
        with self._deciding:
            if known := self._decisions.get(_signature(inputs)):
                known.routine.warm_up(inputs, symbols, context)
            else:
                self._decide(inputs, symbols, context)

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

    def _decide(self, inputs: Sequence[Any], symbols: Symbols, context: CallContext) -> None:
        kept = {each.timings.winning_plan: each.routine for each in self._decisions.values()}
        trial = Trial(self._choices, kept, inputs, symbols, context)
        options, key = self._choices.options, self._key(inputs)
        # Without a digest, the key would not tell one version of Plait from another.
        root = options.cache_dir if code_digest() else None
        cache = Folder(root, options.is_model_public) if root else None
        if cache and (content := cache.read_json("timings", key)):
            timings = Timings(**content)
        else:
            timings = trial.measure()
            # A backend that was left out has been warned of, and may work the next time.
            if cache and timings.race.keys() >= self._choices.backends.keys():
                cache.write_json("timings", key, asdict(timings))
        decision = _Decision(_elements(inputs), timings, trial.winner(timings))
        # A new dict, since other threads may be reading the old one.
        self._decisions = {**self._decisions, _signature(inputs): decision}

    def _key(self, inputs: Sequence[Any]) -> str:
        choices, options = self._choices, self._choices.options
        # The weights' values do not affect the time, and nor do the numbers of fresh symbols.
        text = re.sub(r"#\d+", "#", show(choices.graph))
        versions = [(backend.name, backend.version) for backend in choices.policy.named]
        settings = options.threads, options.compiled_in
        return key_of(text, _signature(inputs), versions, settings, cpu_name(), code_digest())


def _signature(inputs: Sequence[Any]) -> Hashable:
    return tuple(x.shape if isinstance(x, np.ndarray) else None for x in inputs)


def _elements(inputs: Sequence[Any]) -> int:
    return 1 + sum(x.size for x in inputs if isinstance(x, np.ndarray))
