"""A model's workers. To the parent's program they are one routine, which takes any call."""

from __future__ import annotations

import logging
import math
import os
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from plait.backends.watch import UNWATCHED, Watch
from plait.errors import BackendError, DeadlineError, warn
from plait.hardware import memory_bytes
from plait.ir import Array, DType
from plait.origin import Origin
from plait.plan.sharding import Spread
from plait.processes.process import Lost, Process, Reply
from plait.processes.shared import WINDOW, SharedMemory
from plait.runtime.program import Program
from plait.runtime.sizes import Symbols
from plait.runtime.trace import Span

logger = logging.getLogger("plait.workers")

_REPLICA = "plait.workers.replica:Replica"
_POLL_SECONDS = 0.02


class WorkerTimeout(DeadlineError, BackendError):
    """Whether the worker stopped in time or had to be killed is no concern of the caller's."""


@dataclass
class _Post:
    """Whichever process holds it serves one request at a time."""

    number: int
    origin: Origin  # With its share of the threads.
    process: Process | None = None

    def vacate(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()


class Workers:
    may_share = False
    uploaded: Collection[int] = ()

    def __init__(self, origin: Origin) -> None:
        count, threads = origin.options.workers, origin.options.threads
        shares = (threads // count + (number < threads % count) or 1 for number in range(count))
        self._posts = [
            _Post(number, replace(origin, options=replace(origin.options, threads=n, workers=0)))
            for number, n in enumerate(shares)
        ]
        self._origin, self._is_closed = origin, False
        self._reset()
        _all.add(self)
        weakref.finalize(self, _vacate, self._posts)

    def start(self) -> Program:
        """The first worker fills the cache, from which the others then load."""
        try:
            for post in self._posts:
                post.process = Process(_REPLICA, self._memory, post.number)
            replies = [
                self._ask(post, ("load", post.origin), (), UNWATCHED) for post in self._posts
            ]
        except BaseException:
            _vacate(self._posts)
            raise
        for warning in replies[0].warnings:
            warn(warning)
        interface, workload = replies[0].answer
        self.uploaded = range(len(interface.inputs))
        return Program(
            interface, self, Spread(workload, len(self._posts), WINDOW), self._origin.options
        )

    def run(
        self, inputs: Sequence[Any], symbols: Symbols, watch: Watch, into: Sequence[Any] = ()
    ) -> list[Any]:
        summary, results = self.call(("run_logged" if watch.probe else "run",), inputs, watch, into)
        if isinstance(watch.probe, Span):
            watch.probe.elsewhere.append(summary)
        return results

    def warm_up(self, inputs: Sequence[Any], symbols: Symbols, watch: Watch) -> None:
        with self._taking_all, ExitStack() as stack:
            for post in [stack.enter_context(self._held()) for _ in self._posts]:
                for warning in self._ask(post, ("warm_up",), inputs, watch).warnings:
                    warn(warning)

    def call(
        self, request: Sequence[Any], inputs: Sequence[Any], watch: Watch, into: Sequence[Any] = ()
    ) -> tuple[Any, list[Any]]:
        """Have any worker run a method of `Replica`."""
        try:
            with self._held(watch) as post:
                answer, tensors, warnings = self._ask(post, request, inputs, watch)
                results = list(map(_kept, tensors, into or [None] * len(tensors)))
        except DeadlineError as error:
            raise WorkerTimeout(*error.args) from None
        for warning in warnings:
            warn(warning)
        return answer, results

    def buffer(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if not self._memory:
            return np.zeros(shape, dtype)
        return np.ndarray(shape, dtype, self._memory.buffer(math.prod(shape) * dtype.itemsize))

    def close(self) -> None:
        """Workers that are busy end when their request does."""
        self._is_closed = True
        with suppress(DeadlineError), ExitStack() as stack:
            while True:
                stack.enter_context(self._held(Watch(0)))

    def _ask(
        self, post: _Post, request: Sequence[Any], inputs: Sequence[Any], watch: Watch
    ) -> Reply:
        causes: list[str] = []
        while len(causes) < 2:
            try:
                if not (post.process and post.process.is_alive):
                    self._replace(post, loads=request[0] != "load")
                assert post.process
                watch = watch.renewed() if causes else watch
                watch.check()
                return post.process.ask(request, inputs, watch)
            except Lost as cause:
                causes.append(str(cause))
                logger.warning("worker %d was lost (%s), and is replaced", post.number, causes[-1])
        kind = WorkerTimeout if watch.has_run_out else BackendError
        raise kind(f"two workers were lost to one request: {', and then '.join(causes)}")

    def _replace(self, post: _Post, loads: bool) -> None:
        post.vacate()
        post.process = Process(_REPLICA, self._memory, post.number)
        try:
            if loads:
                post.process.ask(("load", post.origin), (), UNWATCHED)
        except BaseException:
            post.vacate()
            raise

    def _take(self, watch: Watch) -> _Post:
        while True:
            try:
                self._tickets.get(timeout=_POLL_SECONDS)
                return self._idle.pop()
            except Empty:
                watch.check()

    def _give_back(self, post: _Post) -> None:
        if self._is_closed:
            post.vacate()
        self._idle.append(post)
        self._tickets.put(None)

    @contextmanager
    def _held(self, watch: Watch = UNWATCHED) -> Iterator[_Post]:
        post = self._take(watch)
        try:
            yield post
        finally:
            self._give_back(post)

    def _reset(self) -> None:
        """A forked child starts workers of its own, when it needs them."""
        for post in self._posts:
            if post.process:
                post.process.disown()
            post.process = None
        self._memory = SharedMemory.create(len(self._posts), memory_bytes())
        # The last to have worked is the first to work again, since its caches are warm.
        self._idle = self._posts[::-1]
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in self._posts:
            self._tickets.put(None)
        self._taking_all = threading.Lock()


def _kept(tensor: Any, place: Array | None) -> Any:
    if place is None:
        return tensor.copy() if type(tensor) is np.ndarray else tensor
    if place.shape != tensor.shape:
        return tensor.copy()
    place[...] = tensor
    return place


def _vacate(posts: Sequence[_Post]) -> None:
    for post in posts:
        post.vacate()


def _after_fork() -> None:
    for workers in list(_all):
        workers._reset()


_all: weakref.WeakSet[Workers] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
