"""Continuous batching: each step of the decoder serves every request that is under way.

It has no thread of its own. Whichever caller lacks its next result runs the next step, for all. A
step changes nothing until the model has returned, so one that is interrupted is simply run again.
Only a continuation cannot be repeated: a request whose own was cut short fails.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from plait.ir import Array, dims
from plait.model import Model
from plait.ops.pages import PAGE
from plait.support.errors import BackendError, PlaitError, reporting_memory
from plait.tasks.generation.pages import PagePool
from plait.tasks.generation.turn import Turn

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MOST_AT_ONCE = 32
# The prompts' tokens in one step: enough for GEMMs at full speed, or few while others are waiting.
_CHUNK, _CHUNK_BESIDE_DECODING = 256, 64
# Finished sequences are kept for their prefixes: the last one, and others within so many pages.
_IDLE_PAGES = 4
# A table of pages has room to spare, so that a sequence seldom needs a new plan as it grows.
_TABLE_STEP = 16


class Continuation(Protocol[T_co]):
    def __call__(self, logits: Array) -> tuple[T_co, int | None]:
        """From the logits [tokens, vocabulary] of a step: a result, and the next token or None."""


@dataclass(eq=False)
class _Sequence(Generic[T]):
    tokens: list[int]
    continuation: Continuation[T]
    wants_all: bool  # The logits of every token, and not only of the last.
    computed: int = 0  # How many tokens the cache holds.
    pages: list[int] = field(default_factory=list)
    results: deque[T] = field(default_factory=deque)
    error: Exception | None = None
    is_over: bool = False
    has_run: bool = False  # Until then, it may find a longer prefix to reuse.
    is_advancing: bool = False  # Between steps, this means that an interrupt came in its midst.

    @property
    def left(self) -> int:
        return len(self.tokens) - self.computed

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self.error, self.is_over = error, True


class Stream(Iterator[T]):
    """A request's results. Closing it from any thread, or dropping it, cancels the request."""

    def __init__(self, scheduler: Scheduler, sequence: _Sequence[T]) -> None:
        self._scheduler, self._sequence, self._is_closed = scheduler, sequence, False
        self.prompt_length = len(sequence.tokens)

    @property
    def is_ready(self) -> bool:
        """Whether `next` needs no step of the model."""
        return bool(self._sequence.results) or self._sequence.is_over

    def __next__(self) -> T:
        sequence, turn = self._sequence, self._scheduler.turn
        try:
            while not self.is_ready:
                if not turn.take(self._scheduler.step):
                    turn.wait(lambda: self.is_ready)
            if self._is_closed:
                raise StopIteration
            if sequence.results:
                return sequence.results.popleft()
            raise sequence.error or StopIteration
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._sequence.is_over = True
        if not self._is_closed:
            self._is_closed = True
            # Or else the step that is under way does it.
            self._scheduler.turn.take(self._scheduler.retire)

    def __del__(self) -> None:
        with suppress(AttributeError):  # An interrupt may cut `__init__` short.
            self.close()


class Scheduler:
    def __init__(self, model: Model) -> None:
        self._model, self._is_closed = model, False
        self._waiting: deque[_Sequence[Any]] = deque()
        # Whoever has the turn owns the pool and the sequences that have been admitted.
        self.turn = Turn()
        active: list[_Sequence[Any]] = []
        idle: list[_Sequence[Any]] = []
        self._active, self._idle = active, idle  # The oldest first.
        cache = next(spec for spec in model.inputs if spec.name == "cache")
        assert cache.shape and cache.dtype
        page_shape: Any = cache.shape[1:]
        self.pool = PagePool(
            tuple(dims.known(page_shape)),
            cache.dtype,
            lambda: {page for sequence in active + idle for page in sequence.pages},
        )

    def run(
        self, prompt: Sequence[int], continuation: Continuation[T], wants_all: bool = False
    ) -> Stream[T]:
        """The continuation's results. The request joins the next step, whoever runs that.

        With `wants_all` it gets the prompt's logits a chunk at a time, and cannot go on from them.
        """
        sequence = _Sequence(list(prompt), continuation, wants_all)
        stream = Stream(self, sequence)
        self._waiting.append(sequence)
        return stream

    def close(self) -> None:
        self._is_closed = True
        self.turn.take(self.retire)

    def step(self) -> None:
        self.retire()
        while self._waiting and len(self._active) < MOST_AT_ONCE:
            # It leaves one list only once it is in the other, so that an interrupt cannot lose it.
            if not (arrival := self._waiting[0]).is_over and arrival not in self._active:
                self._active.append(arrival)
                self._reuse_prefix(arrival)
            self._waiting.popleft()
        if counts := self._plan():
            self._compute(counts)
        self.retire()

    def retire(self) -> None:
        for sequence in list(self._active):
            if sequence.is_advancing:
                sequence.fail(BackendError("an interrupt cut this reply short: ask again"))
            if sequence.is_over:
                self._active.remove(sequence)
                self._idle.append(sequence)
        while len(self._idle) > 1 and sum(len(s.pages) or 1 for s in self._idle) > _IDLE_PAGES:
            del self._idle[0]
        if self._is_closed:
            for sequence in [*self._active, *self._waiting.copy()]:
                sequence.fail(PlaitError("the generator is closed"))
            self._active.clear()
            self._idle.clear()
            self.pool.empty()

    def _compute(self, counts: dict[_Sequence[Any], int]) -> None:
        wanted = {s: n if s.wants_all else int(n == s.left) for s, n in counts.items()}
        try:
            logits = self._model.run(self._feeds(counts, wanted))["logits"]
        except PlaitError as error:
            for sequence in counts:
                sequence.fail(error)
            return
        for sequence, count in counts.items():
            own, logits = logits[: wanted[sequence]], logits[wanted[sequence] :]
            try:
                with reporting_memory():
                    _advance(sequence, count, own)
            # It fails no other request. What a signal's handler raises is for the caller.
            except PlaitError as error:
                sequence.fail(error)

    def _plan(self) -> dict[_Sequence[Any], int]:
        """How many tokens each sequence computes. Prompts go in their order of arrival."""
        is_decoding = any(sequence.left == 1 for sequence in self._active)
        room, counts = _CHUNK_BESIDE_DECODING if is_decoding else _CHUNK, {}
        for sequence in self._active:
            if room and not sequence.has_run:
                self._reuse_prefix(sequence)
            count = 1 if sequence.left == 1 else min(sequence.left, room)
            if count and not sequence.is_over and self._make_room(sequence, count):
                room -= 0 if sequence.left == 1 else count
                counts[sequence], sequence.has_run = count, True
        return counts

    def _feeds(
        self, counts: dict[_Sequence[Any], int], wanted: dict[_Sequence[Any], int]
    ) -> dict[str, Array]:
        width = -(-max(len(s.pages) for s in counts) // _TABLE_STEP) * _TABLE_STEP
        tables = np.zeros((len(counts), width), np.int64)
        rows: list[tuple[int, ...]] = []
        places: list[int] = []
        for number, (s, count) in enumerate(counts.items()):
            tables[number, : len(s.pages)] = s.pages
            for at in range(s.computed, s.computed + count):
                rows.append((s.tokens[at], at, number, s.pages[at // PAGE] * PAGE + at % PAGE))
            places += range(len(rows) - wanted[s], len(rows))
        columns = np.array(rows, np.int64).T.copy()
        feeds = dict(zip(("tokens", "positions", "sequences", "slots"), columns, strict=True))
        return feeds | {
            "tables": tables,
            "wanted": np.array(places, np.int64),
            "cache": self.pool.cache,
        }

    def _make_room(self, sequence: _Sequence[Any], count: int) -> bool:
        """Short of memory, it takes the pages of finished requests, and then of later ones.

        Those are computed again when there is room. Only the earliest request never has to wait.
        """
        while len(sequence.pages) * PAGE < sequence.computed + count:
            try:
                with reporting_memory():
                    sequence.pages.append(self.pool.free_page())
            except PlaitError as error:
                place = self._active.index(sequence)
                # One that wants all its logits has handed some over, and cannot start again.
                later = [s for s in self._active[place + 1 :] if s.pages and not s.wants_all]
                if self._idle:
                    del self._idle[0]
                elif later:
                    later[-1].computed, later[-1].pages, later[-1].has_run = 0, [], False
                else:
                    if not place:
                        sequence.fail(error)
                    return False
        return True

    def _reuse_prefix(self, sequence: _Sequence[Any]) -> None:
        """The last token is always computed, for its logits."""
        prompt = [] if sequence.wants_all else sequence.tokens[:-1]
        shared = {
            s: _common_length(prompt, s.tokens[: s.computed]) for s in self._idle + self._active
        }
        donor = max(shared, key=shared.__getitem__)
        if (length := shared[donor]) <= sequence.computed:
            return
        if donor in self._idle and length == donor.computed:
            self._idle.remove(donor)
            sequence.pages, sequence.computed = donor.pages, length
            return
        whole, rest = divmod(length, PAGE)
        try:
            last = [self.pool.copy_of(donor.pages[whole])] if rest else []
        except MemoryError:
            last, length = [], length - rest
        sequence.pages, sequence.computed = donor.pages[:whole] + last, length


def _advance(sequence: _Sequence[Any], count: int, logits: Array) -> None:
    if not len(logits):
        sequence.computed += count
        return
    sequence.is_advancing = True
    result, token = sequence.continuation(logits)
    sequence.tokens += [] if token is None else [token]
    sequence.computed += count
    sequence.results.append(result)
    if not sequence.left:
        sequence.is_over = True
    sequence.is_advancing = False


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
