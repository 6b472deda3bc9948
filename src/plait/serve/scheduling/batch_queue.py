"""Merges the parts of waiting requests into batches, and lets long requests take turns."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from plait.model import Model, program_of
from plait.serve.metrics import ModelMetrics
from plait.serve.scheduling.delivery import deliver
from plait.serve.scheduling.scheduler import Queue, Scheduler

P = TypeVar("P")
Cancelled = Callable[[], bool]
# Gives a result or an error for each part. It may stop once its requests are cancelled.
Compute = Callable[[Model, Sequence[P], Cancelled], Sequence[Any]]

# Long enough to hide a call's fixed costs, and short enough for a request to wait behind.
TURN_SECONDS = 0.1
# How far past requests of other kinds a turn looks for more of its own.
_MOST_SKIPPED = 256


class Part(NamedTuple, Generic[P]):
    """The least of a request that can be computed."""

    content: P
    work: int  # In tokens or in bytes.
    rows: int


@dataclass(frozen=True)
class Work(Generic[P]):
    parts: Sequence[Part[P]]
    compute: Compute[P]
    # Requests of one kind may share a batch, which the `compute` of any of them takes.
    # With None, each part is a batch.
    kind: Hashable = None


class _Ticket:
    def __init__(self, work: Work[Any], turn_size: int) -> None:
        self.parts, self.compute, self.kind = work.parts, work.compute, work.kind
        self.left = sum(part.work for part in work.parts)  # The work that no turn has taken.
        self.share = max(min(self.left, turn_size), work.parts[0].work)
        self.taken, self.missing = 0, len(work.parts)
        self.results: list[Any] = [None] * len(work.parts)
        self.is_queued, self.is_over, self.arrived = True, False, time.perf_counter()
        self.loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[list[Any] | Exception] = self.loop.create_future()

    def settle(self, outcome: list[Any] | Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class _Portion(NamedTuple):
    """What one turn has of one request."""

    ticket: _Ticket
    start: int
    parts: Sequence[Part[Any]]


class BatchQueue(Queue):
    """A batch has from `least` to `most` units of work, if that many are waiting.

    A few requests get all the threads. Under load, narrow batches run side by side, which spares
    them the barriers between threads, and hides each one's Python behind the others' kernels.
    """

    def __init__(
        self, scheduler: Scheduler, metrics: ModelMetrics, model: Model, least: int, most: int
    ) -> None:
        super().__init__(scheduler, max(model.threads, model.workers))
        self._metrics, self._model, self._least, self._most = metrics, model, least, most
        self._widest = self.threads // max(model.workers, 1)
        self._divides = program_of(model).divides_threads
        self._narrow: dict[int, Model] = {}
        self._line: deque[_Ticket] = deque()
        # It has just had a turn, and goes behind those that arrive during that.
        self._resting: list[_Ticket] = []
        self._count = self._round = self._backlog = 0

    def __len__(self) -> int:
        return self._count

    @property
    def round_work(self) -> int:
        return self._round

    @property
    def backlog(self) -> int:
        return self._backlog

    @property
    def turn_size(self) -> int:
        """The work of a turn under load."""
        return self._size(self._narrowest)

    @property
    def _narrowest(self) -> int:
        """The fewest cores that do the least batch within a turn, and leave none over."""
        fewest = self._least * self.pace.value / TURN_SECONDS if self._divides else self._widest
        widths = range(1, self._widest)
        return next((n for n in widths if n >= fewest and not self._widest % n), self._widest)

    def _size(self, width: int) -> int:
        fitting = int(width * TURN_SECONDS / self.pace.value) if self.pace.value else 0
        return max(self._least, min(fitting, self._most))

    def warm_up(self, work: Work[Any]) -> list[Any]:
        """Each part's result. It is computed twice, and the second time gives the first pace."""
        for _ in range(2):
            started = time.perf_counter()
            results = [work.compute(self._model, [x.content], lambda: False)[0] for x in work.parts]
        seconds = time.perf_counter() - started
        self.pace.record(seconds, self._widest, sum(part.work for part in work.parts))
        return results

    async def submit(self, work: Work[Any]) -> list[Any]:
        """The result of each part. Cancelling this cancels the work."""
        ticket, scheduler = _Ticket(work, self.turn_size), self.scheduler
        with scheduler.lock:
            scheduler.admit(self, is_long=ticket.left > ticket.share)
            self._line.append(ticket)
            self._count += 1
            self._round += ticket.share
            self._backlog += ticket.left
            scheduler.wake(self)
        try:
            outcome = await ticket.outcome
        except asyncio.CancelledError:
            with scheduler.lock:
                self._end(ticket)
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def take(self, free: int) -> tuple[Callable[[], None], int] | None:
        self._line.extend(self._resting)
        self._resting.clear()
        while not self._line[0].is_queued:
            self._line.popleft()
        if (width := self._width(self._line[0], free)) > free:
            return None
        model, room = self._model, self._size(width)
        if width < self._widest:
            if width not in self._narrow:
                self._narrow[width] = Model(program_of(model).on_threads(width))
            model = self._narrow[width]
            # What is waiting is shared among the free cores.
            room = min(room, max(self._backlog * width // free, self._least))
        return partial(self._run, model, self._batch(room), width), width

    def _width(self, first: _Ticket, free: int) -> int:
        narrow, part = self._narrowest, first.parts[first.taken]
        is_short = first.kind is not None and part.work <= 2 * self._size(narrow)
        # Half a turn for every core, since less would not pay for a call on each.
        is_loaded = (
            2 * self.seconds(self._backlog) >= TURN_SECONDS and self._backlog > 2 * part.work
        )
        return narrow if is_short and (is_loaded or free < self._widest) else self._widest

    def _batch(self, room: int) -> list[_Portion]:
        line = self._line
        batch: list[_Portion] = []
        skipped: list[_Ticket] = []
        while line and len(skipped) < _MOST_SKIPPED:
            if not (ticket := line.popleft()).is_queued:
                continue
            if batch and ticket.kind != batch[0].ticket.kind:
                skipped.append(ticket)
                continue
            if batch and ticket.parts[ticket.taken].work > room:
                skipped.append(ticket)
                break
            batch.append(portion := self._portion(ticket, room if ticket.kind is not None else 0))
            room -= sum(part.work for part in portion.parts)
            if ticket.is_queued or ticket.kind is None:
                break
        line.extendleft(reversed(skipped))
        return batch

    def _portion(self, ticket: _Ticket, room: int) -> _Portion:
        """One part, and as many more as fit."""
        start, parts = ticket.taken, ticket.parts
        stop, work = start + 1, parts[start].work
        while room and stop < len(parts) and work + parts[stop].work <= room:
            stop, work = stop + 1, work + parts[stop].work
        ticket.taken, ticket.left, self._backlog = stop, ticket.left - work, self._backlog - work
        if stop < len(parts):
            self._resting.append(ticket)
        else:
            self._dequeue(ticket)
        return _Portion(ticket, start, parts[start:stop])

    def _dequeue(self, ticket: _Ticket) -> None:
        if ticket.is_queued:
            ticket.is_queued = False
            self._count -= 1
            self._round -= ticket.share
            self._backlog -= ticket.left

    def _end(self, ticket: _Ticket) -> None:
        self._dequeue(ticket)
        ticket.is_over, ticket.parts = True, ()

    def _run(self, model: Model, batch: Sequence[_Portion], width: int) -> None:
        started = time.perf_counter()
        outcomes = _computed(model, batch)
        seconds, ended = time.perf_counter() - started, []
        parts = [part for portion in batch for part in portion.parts]
        with self.scheduler.lock:
            # A batch that has failed or was stopped says nothing of the pace.
            if not any(isinstance(each, Exception) for each in outcomes):
                self.pace.record(seconds, width, sum(part.work for part in parts))
            for (ticket, start, _), outcome in zip(batch, outcomes, strict=True):
                if not isinstance(outcome, Exception):
                    ticket.results[start : start + len(outcome)] = outcome
                    ticket.missing -= len(outcome)
                if not ticket.missing or isinstance(outcome, Exception):
                    self._end(ticket)
                    whole = outcome if ticket.missing else ticket.results
                    ended.append((ticket.loop, partial(ticket.settle, whole)))
        deliver(ended)
        self._metrics.batch(seconds, sum(part.rows for part in parts), len(batch))
        for ticket, start, _ in batch:
            if not start:
                self._metrics.waits.observe(started - ticket.arrived)


def _computed(model: Model, batch: Sequence[_Portion]) -> list[list[Any] | Exception]:
    """For each portion, the results of its parts or its first error."""

    def cancelled() -> bool:
        return all(portion.ticket.is_over for portion in batch)

    try:
        contents = [part.content for portion in batch for part in portion.parts]
        results = iter(batch[0].ticket.compute(model, contents, cancelled))
    except Exception as error:
        if len(batch) == 1 or cancelled():
            return [error] * len(batch)
        # One at a time, so that only the request at fault fails.
        return [outcome for portion in batch for outcome in _computed(model, [portion])]
    shares = ([next(results) for _ in portion.parts] for portion in batch)
    return [next((x for x in share if isinstance(x, Exception)), share) for share in shares]
