"""Finds the fastest placement for one call: times the pieces, schedules them, and holds a race."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from plait.backends.device import HOST
from plait.backends.protocol import Backend
from plait.compiler.autotuning.list_scheduling import earliest_finish, pieces
from plait.compiler.placement import Placements, Policy
from plait.compiler.strands import strands
from plait.ir import BOX, Graph, Node, Sizes, Value
from plait.ops import cost
from plait.runtime import timing
from plait.runtime.sizes import Symbols
from plait.runtime.vm.plan import Cluster, Placement
from plait.runtime.vm.routine import Routine
from plait.support.call_context import CallContext
from plait.support.errors import BackendError, warn
from plait.support.options import Options

MIXED = "mixed"


@dataclass(frozen=True)
class Timings:
    race: dict[str, float]  # A call's seconds with each backend preferred, and when mixed.
    pieces: list[dict[str, float]]  # Each one's seconds on each backend.
    schedule: list[str | None]  # Each one's backend when mixed.

    @property
    def best_single(self) -> str:
        return min((name for name in self.race if name != MIXED), key=self.race.__getitem__)

    @property
    def winner(self) -> str:
        mixed = self.race.get(MIXED, math.inf) * timing.MARGIN
        return MIXED if mixed < self.race[self.best_single] else self.best_single

    @property
    def mixed_plan(self) -> Hashable:
        return self.best_single, *self.schedule

    @property
    def winning_plan(self) -> Hashable:
        return self.mixed_plan if self.winner == MIXED else self.winner


@dataclass(frozen=True)
class Choices:
    """A graph, and the ways in which it could be placed."""

    graph: Graph
    policy: Policy
    options: Options
    build: Callable[[Policy, Placements | None], Routine]

    @cached_property
    def backends(self) -> dict[str, Backend]:
        return {backend.name: backend for backend in self.policy.named}

    @cached_property
    def strands(self) -> Mapping[Node, int]:
        return strands(self.graph) if self.options.executor == "parallel" else {}

    @cached_property
    def pieces(self) -> list[Cluster]:
        return pieces(self.graph, self.policy, self.strands)

    def single(self, name: str) -> Routine:
        return self.build(self._preferring(name), None)

    def in_pieces(self, name: str) -> Routine:
        """Each piece is a strand of its own number."""
        policy = self._preferring(name)
        placements = {
            node: Placement(policy.choose(node, {}).backend, strand=number)
            for number, piece in enumerate(self.pieces)
            for node in piece.nodes
        }
        return self.build(policy, placements)

    def mixed(self, timings: Timings) -> Routine:
        placements: Placements = {}
        for piece, choice, times in zip(self.pieces, timings.schedule, timings.pieces, strict=True):
            policy = self._preferring(choice or timings.best_single)
            listing = ", ".join(f"{name} {1e3 * seconds:.3g} ms" for name, seconds in times.items())
            for node in piece.nodes:
                place = policy.choose(node, {})
                reason = f"measured: {listing}" if len(times) > 1 else place.reason
                placements[node] = replace(place, reason=reason, strand=self.strands.get(node, 0))
        return self.build(self._preferring(timings.best_single), placements)

    def _preferring(self, name: str) -> Policy:
        return self.policy.preferring(self.backends[name])


class Trial:
    def __init__(
        self,
        choices: Choices,
        compiled: Mapping[Hashable, Routine],
        inputs: Sequence[Any],
        symbols: Symbols,
        context: CallContext,
    ) -> None:
        """`compiled` has the plans that earlier trials kept."""
        self._choices, self._compiled = choices, compiled
        self._inputs, self._symbols, self._context = inputs, symbols, context
        self._ready: dict[Hashable, Routine] = {}
        self._transfer_seconds = timing.transfer_timer()

    def measure(self) -> Timings:
        choices, failures = self._choices, {}
        singles: dict[str, Routine] = {}
        seconds: list[dict[str, float]] = [{} for _ in choices.pieces]
        for name in choices.backends:
            try:
                single = self._warm(name, partial(choices.single, name))
                # One that is left with no node would only race the others under its own name.
                used = {step.where for step in single.all_steps()}
                if name in used or used.isdisjoint(choices.backends):
                    self._time_pieces(name, seconds)
                    singles[name] = single
            except BackendError as error:
                failures[name] = error
        for name, failure in failures.items():
            if choices.options.strict or not singles:
                raise failure
            warn(f"measured placement leaves out {name!r}: {failure}")

        timings = Timings(self._race(singles), seconds, self._schedule(seconds))
        if len(set(timings.schedule) - {None}) < 2:
            return timings
        mixed = self._warm(timings.mixed_plan, partial(choices.mixed, timings))
        return replace(timings, race=self._race({**singles, MIXED: mixed}))

    def winner(self, timings: Timings) -> Routine:
        if timings.winner == MIXED:
            return self._warm(timings.mixed_plan, partial(self._choices.mixed, timings))
        return self._warm(timings.winner, partial(self._choices.single, timings.winner))

    def _warm(self, plan: Hashable, build: Callable[[], Routine]) -> Routine:
        if plan not in self._ready:
            routine = self._compiled.get(plan) or build()
            routine.warm_up(self._inputs, self._symbols, self._context)
            self._ready[plan] = routine
        return self._ready[plan]

    def _time_pieces(self, name: str, seconds: Sequence[dict[str, float]]) -> None:
        routine = self._choices.in_pieces(name)
        routine.warm_up(self._inputs, self._symbols, self._context)
        run = partial(routine.run, self._inputs, self._symbols)
        for (number, where), time in timing.strand_seconds(run, self._context).items():
            seconds[number][where] = time

    def _race(self, routines: Mapping[str, Routine]) -> dict[str, float]:
        arguments = self._inputs, self._symbols, self._context
        return timing.race({name: partial(each.run, *arguments) for name, each in routines.items()})

    def _schedule(self, seconds: Sequence[Mapping[str, float]]) -> list[str | None]:
        choices = self._choices
        costs = [{choices.backends.get(name): t for name, t in times.items()} for times in seconds]
        # The host's backends share its cores, unless the user has asked for them to overlap.
        overlap = choices.options.executor == "parallel"

        def resource(backend: Backend | None) -> Hashable:
            return backend if overlap or (backend and not backend.on_host) else None

        chosen = earliest_finish(choices.pieces, costs, self._crossing, resource)
        return [backend.name if backend else None for backend in chosen]

    def _crossing(self, value: Value, source: Backend | None, target: Backend | None) -> float:
        if source is target or value.type == BOX:
            return 0
        here, there = (end.device(value.type) if end else HOST for end in (source, target))
        shape = Sizes(self._symbols).shape(value.shape)
        return self._transfer_seconds(here, there, shape, value.dtype) + cost.BOUNDARY_SECONDS
