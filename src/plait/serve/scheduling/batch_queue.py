"""Merges the parts of waiting requests into batches, and lets long requests take turns."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from plait.serve.metrics import ModelMetrics
from plait.serve.scheduling.delivery import deliver
from plait.serve.scheduling.scheduler import Queue, Scheduler

P = TypeVar("P")
Cancelled = Callable[[], bool]
# Gives a result or an error for each part. It may stop once its requests are cancelled.
Compute = Callable[[Sequence[P], Cancelled], Sequence[Any]]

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
        self.share = min(self.left, turn_size)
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
    """A batch has from `least` to `most` units of work, if that many are waiting."""

    def __init__(
        self, scheduler: Scheduler, metrics: ModelMetrics, workers: int, least: int, most: int
    ) -> None:
        super().__init__(scheduler, bool(workers))
        self._metrics, self._bounds = metrics, (least, most)
        self._line: deque[_Ticket] = deque()
        # It has just had a turn, and goes behind those that arrive during that.
        self._resting: list[_Ticket] = []
        self._count = self._round = self._backlog = 0
        scheduler.add(self, workers)

    def __len__(self) -> int:
        return self._count

    @property
    def is_ready(self) -> bool:
        return bool(self._count)

    @property
    def round_seconds(self) -> float:
        return self._round * self.pace.value

    @property
    def backlog_seconds(self) -> float:
        return self._backlog * self.pace.value

    @property
    def turn_size(self) -> int:
        (least, most), pace = self._bounds, self.pace.value
        return max(least, min(int(TURN_SECONDS / pace), most)) if pace else least

    def warm_up(self, work: Work[Any]) -> None:
        """Compute it twice, and take the first estimate of the pace from the second time."""
        for _ in range(2):
            started = time.perf_counter()
            for part in work.parts:
                work.compute([part.content], lambda: False)
        self.pace.record(time.perf_counter() - started, sum(part.work for part in work.parts))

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

    def take(self) -> Callable[[], None]:
        line, room = self._line, self.turn_size
        line.extend(self._resting)
        self._resting.clear()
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
        return partial(self._run, batch)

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

    def _run(self, batch: Sequence[_Portion]) -> None:
        started = time.perf_counter()
        outcomes = _computed(batch)
        seconds, ended = time.perf_counter() - started, []
        parts = [part for portion in batch for part in portion.parts]
        with self.scheduler.lock:
            # A batch that has failed or was stopped says nothing of the pace.
            if not any(isinstance(each, Exception) for each in outcomes):
                self.pace.record(seconds, sum(part.work for part in parts))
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


def _computed(batch: Sequence[_Portion]) -> list[list[Any] | Exception]:
    """For each portion, the results of its parts or its first error."""

    def cancelled() -> bool:
        return all(portion.ticket.is_over for portion in batch)

    try:
        contents = [part.content for portion in batch for part in portion.parts]
        results = iter(batch[0].ticket.compute(contents, cancelled))
    except Exception as error:
        if len(batch) == 1 or cancelled():
            return [error] * len(batch)
        # One at a time, so that only the request at fault fails.
        return [outcome for portion in batch for outcome in _computed([portion])]
    shares = ([next(results) for _ in portion.parts] for portion in batch)
    return [next((x for x in share if isinstance(x, Exception)), share) for share in shares]
