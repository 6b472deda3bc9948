"""A stateful model's state for each sequence id. A call that fails does not move it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.ir import Array
from plait.serve.limits import Limits
from plait.serve.refusals import overloaded
from plait.support.errors import InputError


class SequenceControl(NamedTuple):
    id: int | str
    starts: bool
    ends: bool


@dataclass
class Held:
    state: Sequence[Array]


@dataclass
class _Sequence:
    state: Sequence[Array] | None = None  # None before its start, and after its end.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    requests: int = 0
    used: float = 0


class Sequences:
    def __init__(self, first: Sequence[Array], limits: Limits) -> None:
        self._first, self._seconds = first, limits.sequence_seconds
        fitting = limits.memory_bytes // max(sum(each.nbytes for each in first), 1)
        self._most = max(min(limits.sequences, fitting), 1)
        self._sequences: dict[int | str, _Sequence] = {}

    @asynccontextmanager
    async def turn(self, control: SequenceControl) -> AsyncIterator[Held]:
        """A sequence's requests take turns."""
        sequence = self._sequences.get(control.id) or self._added(control.id)
        sequence.requests += 1
        try:
            async with sequence.turn:
                state = None if self._has_expired(sequence) else sequence.state
                if (state := self._first if control.starts else state) is None:
                    raise InputError(
                        f"sequence {control.id!r:.60} is unknown, has ended, or was idle for over "
                        f"{self._seconds:g} s: begin it with sequence_start"
                    )
                yield (held := Held(state))
                sequence.state = None if control.ends else held.state
                sequence.used = time.monotonic()
        finally:
            sequence.requests -= 1
            if not sequence.requests and sequence.state is None:
                del self._sequences[control.id]

    def _has_expired(self, sequence: _Sequence) -> bool:
        return time.monotonic() - sequence.used > self._seconds

    def _added(self, name: int | str) -> _Sequence:
        if len(self._sequences) >= self._most:
            pairs = self._sequences.items()
            self._sequences = {k: x for k, x in pairs if x.requests or not self._has_expired(x)}
        if len(self._sequences) >= self._most:
            raise overloaded(f"the model has {self._most:,} open sequences")
        return self._sequences.setdefault(name, _Sequence())
