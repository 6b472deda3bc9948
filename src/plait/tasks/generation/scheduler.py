"""Continuous batching: each step of the decoder serves every request that is under way.

It has no thread of its own. Whichever caller lacks its next result runs the next step, for all. A
step changes nothing until the model has returned, so one that is interrupted is simply run again.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from plait.ir import Array, dims
from plait.model import Model
from plait.ops.kv_cache import PAGE
from plait.support.errors import PlaitError
from plait.tasks.generation.pages import PagePool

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

    @property
    def left(self) -> int:
        return len(self.tokens) - self.computed


class Scheduler:
    def __init__(self, model: Model) -> None:
        self._model = model
        cache = next(spec for spec in model.inputs if spec.name == "cache")
        assert cache.shape and cache.dtype
        page_shape: Any = cache.shape[1:]
        self.pool = PagePool(tuple(dims.known(page_shape)), cache.dtype)
        self._waiting: deque[_Sequence[Any]] = deque()
        self._active: list[_Sequence[Any]] = []
        self._idle: list[_Sequence[Any]] = []  # The oldest first.
        # Whoever holds the turn owns the pool and the sequences that have been admitted.
        self._turn, self._news = threading.Lock(), threading.Condition()

    def run(
        self, prompt: Sequence[int], continuation: Continuation[T], wants_all: bool = False
    ) -> Generator[T, None, None]:
        """The continuation's results. Closing the iterator cancels the request.

        With `wants_all` it gets the prompt's logits a chunk at a time, and cannot go on from them.
        """
        sequence = _Sequence(list(prompt), continuation, wants_all)
        try:
            self._waiting.append(sequence)
            while True:
                was_over = sequence.is_over
                if sequence.results:
                    yield sequence.results.popleft()
                elif sequence.error:
                    raise sequence.error
                elif was_over:
                    return
                elif not self._in_turn(self._step):
                    self._wait_for(sequence)
        finally:
            sequence.is_over = True
            self._in_turn(self._retire)  # Or else the step that is under way does it.

    def _in_turn(self, work: Callable[[], None]) -> bool:
        """False if another thread has the turn."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            work()
        finally:
            self._turn.release()
            with self._news:
                self._news.notify_all()
        return True

    def _wait_for(self, sequence: _Sequence[Any]) -> None:
        with self._news:
            self._news.wait_for(
                lambda: sequence.results or sequence.is_over or not self._turn.locked()
            )

    def _step(self) -> None:
        self._retire()
        while self._waiting and len(self._active) < MOST_AT_ONCE:
            if not (arrival := self._waiting.popleft()).is_over:
                self._active.append(arrival)
                self._guarded(arrival, self._reuse_prefix)
        if not (counts := self._plan()):
            return
        wanted = {s: n if s.wants_all else int(n == s.left) for s, n in counts.items()}
        try:
            logits = self._model.run(self._feeds(counts, wanted))["logits"]
        except PlaitError as error:
            for sequence in counts:
                sequence.error, sequence.is_over = error, True
            return
        for sequence, count in counts.items():
            own, logits = logits[: wanted[sequence]], logits[wanted[sequence] :]
            self._guarded(sequence, _advance, count, own)
        self._retire()

    def _plan(self) -> dict[_Sequence[Any], int]:
        """How many tokens each sequence computes. Prompts go in their order of arrival."""
        is_decoding = any(sequence.left == 1 for sequence in self._active)
        room, counts = _CHUNK_BESIDE_DECODING if is_decoding else _CHUNK, {}
        for sequence in self._active:
            count = 1 if sequence.left == 1 else min(sequence.left, room)
            room -= 0 if sequence.left == 1 else count
            self._guarded(sequence, self._make_room, count)
            if count and not sequence.is_over:
                counts[sequence] = count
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

    def _make_room(self, sequence: _Sequence[Any], count: int) -> None:
        while len(sequence.pages) * PAGE < sequence.computed + count:
            sequence.pages.append(self.pool.take())

    def _reuse_prefix(self, sequence: _Sequence[Any]) -> None:
        """The last token is always computed, for its logits."""
        prompt = [] if sequence.wants_all else sequence.tokens[:-1]
        shared = {
            s: _common_length(prompt, s.tokens[: s.computed]) for s in self._idle + self._active
        }
        donor = max(shared, key=shared.__getitem__)
        whole, rest = divmod(shared[donor], PAGE)
        if donor in self._idle and shared[donor] == donor.computed:
            self._idle.remove(donor)
            sequence.pages = donor.pages
        else:
            self.pool.share(donor.pages[:whole])
            sequence.pages = donor.pages[:whole]
            sequence.pages += [self.pool.copy_of(donor.pages[whole])] if rest else []
        sequence.computed = shared[donor]

    def _retire(self) -> None:
        for sequence in [each for each in self._active if each.is_over]:
            self._active.remove(sequence)
            self._idle.append(sequence)
        while len(self._idle) > 1 and sum(len(s.pages) or 1 for s in self._idle) > _IDLE_PAGES:
            self.pool.release(self._idle.pop(0).pages)

    def _guarded(
        self, sequence: _Sequence[Any], work: Callable[..., None], *arguments: Any
    ) -> None:
        """What fails for one request fails no other."""
        try:
            work(sequence, *arguments)
        except Exception as error:
            sequence.error, sequence.is_over = error, True


def _advance(sequence: _Sequence[Any], count: int, logits: Array) -> None:
    if not len(logits):
        sequence.computed += count
        return
    result, token = sequence.continuation(logits)
    sequence.tokens += [] if token is None else [token]
    sequence.computed += count
    sequence.results.append(result)
    sequence.is_over |= not sequence.left


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
