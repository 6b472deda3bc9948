"""The replies of one language model. Its turn is one step of the generator's own batching."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from plait.serve.metrics import ModelMetrics
from plait.serve.scheduling.delivery import Delivery, deliver
from plait.serve.scheduling.scheduler import Queue, Scheduler
from plait.tasks import Generation, Generator
from plait.tasks.generation.scheduler import Stream

# In tokens: what is still expected of a reply that may go on for longer.
_USUAL_LENGTH = 256


@dataclass(eq=False)
class _Reply:
    request: Replies
    index: int
    stream: Stream[Generation]
    most: int | None
    written: int = 0

    @property
    def left(self) -> int:
        """The tokens that it has yet to read and to write."""
        unread = 0 if self.written else self.stream.prompt_length
        return unread + min(self.most - self.written if self.most else _USUAL_LENGTH, _USUAL_LENGTH)


class Replies:
    """One request's pieces, each with the number of its reply. Closing it cancels them all."""

    def __init__(self, queue: ReplyQueue, streams: Sequence[Stream[Generation]]) -> None:
        self._queue, self._unfinished, self.streams = queue, len(streams), streams
        self.loop, self.arrived = asyncio.get_running_loop(), time.perf_counter()
        self.pieces: asyncio.Queue[tuple[int, Generation | Exception]] = asyncio.Queue()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Generation]:
        if not self._unfinished:
            raise StopAsyncIteration
        index, piece = await self.pieces.get()
        if isinstance(piece, Exception):
            raise piece
        self._unfinished -= bool(piece.finish_reason)
        return index, piece

    def close(self) -> None:
        self._queue.withdraw(self)


class ReplyQueue(Queue):
    def __init__(self, scheduler: Scheduler, metrics: ModelMetrics, generator: Generator) -> None:
        super().__init__(scheduler, generator.threads)
        self._metrics, self._generator = metrics, generator
        self._replies: list[_Reply] = []
        self._is_stepping = False

    def __len__(self) -> int:
        return len(self._replies)

    @property
    def round_work(self) -> int:
        return 0  # Replies advance together, and only their backlog is limited.

    @property
    def backlog(self) -> int:
        return sum(reply.left for reply in self._replies)

    def submit(self, streams: Sequence[Stream[Generation]], max_tokens: int | None) -> Replies:
        request = Replies(self, streams)
        with self.scheduler.lock:
            try:
                self.scheduler.admit(self, is_long=True)
            except BaseException:
                request.close()
                raise
            own = [_Reply(request, index, x, max_tokens) for index, x in enumerate(streams)]
            self._replies = self._replies + own
            self.scheduler.wake(self)
        return request

    def withdraw(self, request: Replies) -> None:
        with self.scheduler.lock:
            self._replies = [reply for reply in self._replies if reply.request is not request]
        for stream in request.streams:
            stream.close()

    def take(self, free: int) -> tuple[Callable[[], None], int] | None:
        if free < self.threads or self._is_stepping:
            return None
        self._is_stepping = True
        return partial(self._step, self._replies), self.threads

    def _step(self, replies: Sequence[_Reply]) -> None:
        started, failure = time.perf_counter(), None
        try:
            self._generator.step()
        # The generator fails single requests by itself. This would only be raised again.
        except Exception as error:
            failure = error
        seconds, read = time.perf_counter() - started, 0
        news = [(x, piece) for x in replies for piece in ([failure] if failure else _ready(x))]
        deliver(map(_delivery, news))
        for reply, _ in news:
            if not reply.written:
                read += reply.stream.prompt_length
                self._metrics.waits.observe(started - reply.request.arrived)
            reply.written += 1
        ended = {x for x, piece in news if isinstance(piece, Exception) or piece.finish_reason}
        with self.scheduler.lock:
            self._is_stepping = False
            self.pace.record(seconds, self.threads, read + len(news))
            if ended:
                self._replies = [reply for reply in self._replies if reply not in ended]
        self._metrics.read.inc(read)
        self._metrics.written.inc(len(news))
        self._metrics.batch(seconds, len(news), len({reply.request for reply, _ in news}))


def _ready(reply: _Reply) -> list[Generation | Exception]:
    pieces: list[Generation | Exception] = []
    try:
        while reply.stream.is_ready:
            pieces.append(next(reply.stream))
    except StopIteration:
        pass
    except Exception as error:
        pieces.append(error)
    return pieces


def _delivery(news: tuple[_Reply, Generation | Exception]) -> Delivery:
    reply, piece = news
    return reply.request.loop, partial(reply.request.pieces.put_nowait, (reply.index, piece))
