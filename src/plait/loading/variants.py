"""A model's programs: the one for its declared interface, and those that calls have needed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from plait.ir import Batching
from plait.ir.variant import DECLARED, Variant
from plait.runtime.interface import Interface, NeedsVariant
from plait.runtime.lru import Lru
from plait.runtime.program import Program
from plait.support.call_context import CallContext
from plait.support.errors import InputError, ModelError, UnsupportedError

logger = logging.getLogger("plait.cache")

T = TypeVar("T")
_KEPT = 16


class Chosen(NamedTuple):
    variant: Variant
    program: Program


class _Selection(NamedTuple):
    first: Chosen  # The program to try first.
    positions: list[int]  # Of the wanted outputs, among its own.


class Variants:
    def __init__(self, declared: Program, obtain: Callable[[Variant], Program] | None) -> None:
        self.declared, self._obtain = declared, obtain
        self._all = _Selection(Chosen(DECLARED, declared), [])
        self._programs: Lru[Variant, Program] = Lru(_KEPT)
        self._selections: Lru[tuple[str, ...], _Selection] = Lru()
        # What has served last where each variant's sizes differed. Every step from there only
        # parts more names, so sizes that are equal by chance cost no further program.
        self._parted: dict[Variant, Variant] = {}

    def programs(self) -> list[Program]:
        return [self.declared, *self._programs.values()]

    def run(
        self, feeds: Mapping[str, Any], context: CallContext, outputs: tuple[str, ...] = ()
    ) -> list[Any]:
        """These outputs in this order, or else all of them."""
        first, positions = self._selections.get(outputs, self._select) if outputs else self._all
        try:
            results = first.program.run(feeds, context)
        except NeedsVariant as need:
            results = self._adapt(first.variant, need, lambda x: x.program.run(feeds, context))
        return [results[position] for position in positions] if outputs else results

    def attempt(self, action: Callable[[Chosen], T], outputs: tuple[str, ...] = ()) -> T:
        """The result of `action`, on the first program whose interface it does not overstep."""
        first = self._selections.get(outputs, self._select).first
        try:
            return action(first)
        except NeedsVariant as need:
            return self._adapt(first.variant, need, action)

    def fitting(self, check: Callable[[Program], object]) -> Chosen:
        """The first program that passes `check`."""

        def checked(chosen: Chosen) -> Chosen:
            check(chosen.program)
            return chosen

        return self.attempt(checked)

    def _adapt(self, variant: Variant, need: NeedsVariant, action: Callable[[Chosen], T]) -> T:
        if need.change.fed:
            variant = variant.joined(need.change)
            try:
                return action(self._needed(variant, need))
            except NeedsVariant as further:
                need = further
        parted = self._parted.get(variant) or variant.joined(need.change)
        while True:
            try:
                result = action(self._needed(parted, need))
            except NeedsVariant as further:
                parted = parted.joined(further.change)
            except InputError as error:
                raise InputError(f"{need}. With sizes of their own, {error}") from None
            else:
                self._parted[variant] = parted
                return result

    def _needed(self, variant: Variant, need: NeedsVariant) -> Chosen:
        try:
            return self._chosen(variant)
        except ModelError as error:
            raise ModelError(f"{need}. That needs another program, but {error}") from None

    def _chosen(self, variant: Variant) -> Chosen:
        if not self._obtain:
            raise ModelError("the model's source was not kept")
        is_new = variant not in self._programs
        program = self._programs.get(variant, self._obtain)
        if is_new:  # Another may have made room, which no selection must keep alive.
            self._selections = Lru()
        return Chosen(variant, program)

    def _select(self, outputs: tuple[str, ...]) -> _Selection:
        interface, first = self.declared.interface, self._all.first
        if outputs and interface.saves_work(interface.positions(outputs)):
            needed = tuple(spec.name for spec in interface.outputs if spec.name in outputs)
            try:
                chosen = self._chosen(Variant(needed))
            # It cannot be imported again, and the results are the same anyway.
            except (ModelError, UnsupportedError) as error:
                logger.debug("all outputs are computed: %s", error)
            else:
                first = chosen if _batches_alike(interface, chosen.program.interface) else first
        return _Selection(first, first.program.interface.positions(outputs))


def _batches_alike(whole: Interface, part: Interface) -> bool:
    """A model with a fixed batch takes any other only along the axes that its outputs show."""
    ours, theirs = whole.batching, part.batching
    if not isinstance(ours, Batching) or not ours.fixed:
        return True
    return isinstance(theirs, Batching) and theirs.inputs == ours.inputs
