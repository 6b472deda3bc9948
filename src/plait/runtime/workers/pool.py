"""A model's workers. To the parent's program they are one routine, which takes any call."""

from __future__ import annotations

import logging
import math
import os
import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from plait.ir import Array, DType
from plait.runtime.batching.shard_sizes import Spread
from plait.runtime.program import Program
from plait.runtime.sizes import Symbols
from plait.runtime.vm.trace import Span
from plait.support.call_context import UNLIMITED, CallContext
from plait.support.errors import BackendError, DeadlineError, warn
from plait.support.hardware import memory_bytes
from plait.support.interrupts import Alarm, Finalizer, shielded
from plait.support.options import Options
from plait.support.processes.process import Lost, Process, Reply
from plait.support.processes.shared import WINDOW, SharedMemory

logger = logging.getLogger("plait.workers")

# How long dropping a model waits for its killed workers to go.
_PARTING_SECONDS = 10.0


class WorkerTimeout(DeadlineError, BackendError):
    """Whether the worker stopped in time or had to be killed is no concern of the caller's."""


@dataclass
class _Post:
    """Whichever process holds it serves one request at a time.

    A caller has the post for as long as it holds the lock that it has left there as its `lease`.
    So leaving a `with` gives the post back, and no interrupt can prevent that.
    """

    number: int
    service: str
    load: Sequence[Any]  # The request that loads the model, with its share of the threads.
    process: Process | None = None
    is_loaded: bool = False
    lease: threading.Lock = field(default_factory=threading.Lock)

    def vacate(self) -> None:
        self.is_loaded = False
        if process := self.process:
            process.kill()
            self.process = None

    def fill(self, memory: SharedMemory | None) -> None:
        self.vacate()
        self.process = Process(self.service, memory, self.number)
        self.process.start()


class Workers:
    may_share = updates_in_place = False
    uploaded: Collection[int] = ()

    def __init__(self, service: str, source: object, options: Options) -> None:
        """Each worker runs the class that `service` names, which loads `source` with options."""
        count, threads = options.workers, options.threads
        shares = (threads // count + (number < threads % count) or 1 for number in range(count))
        self._posts = [
            _Post(number, service, ("load", source, replace(options, threads=n, workers=0)))
            for number, n in enumerate(shares)
        ]
        self._options, self._is_closed = options, False
        shielded(self._reset)
        _all.add(self)
        Finalizer(self, partial(_vacate, self._posts), _PARTING_SECONDS)

    def start(self) -> Program:
        """The first worker fills the cache, from which the others then load."""
        try:
            for post in self._posts:
                post.fill(self._memory)
            replies = [self._ask(post, post.load, (), UNLIMITED) for post in self._posts]
        except BaseException:
            self.close()
            raise
        for warning in replies[0].warnings:
            warn(warning)
        interface, workload = replies[0].answer
        self.uploaded = range(len(interface.inputs))
        return Program(interface, self, Spread(workload, len(self._posts), WINDOW), self._options)

    def run(
        self,
        inputs: Sequence[Any],
        symbols: Symbols,
        context: CallContext,
        into: Sequence[Any] = (),
    ) -> list[Any]:
        request = ("run_logged" if context.probe else "run",)
        summary, results = self.call(request, inputs, context, into)
        if isinstance(context.probe, Span):
            context.probe.elsewhere.append(summary)
        return results

    def warm_up(self, inputs: Sequence[Any], symbols: Symbols, context: CallContext) -> None:
        try:
            with self._taking_all, (lease := threading.Lock()):
                self._warm_up_all(lease, inputs, context)
        finally:
            self._hand_on()

    def call(
        self,
        request: Sequence[Any],
        inputs: Sequence[Any],
        context: CallContext,
        into: Sequence[Any] = (),
    ) -> tuple[Any, list[Any]]:
        """Have any worker run a method of `Replica`."""
        try:
            with (lease := threading.Lock()):
                post = self._take(lease, context)
                answer, tensors, warnings = self._ask(post, request, inputs, context)
                results = list(map(_kept, tensors, into or [None] * len(tensors)))
        except DeadlineError as error:
            raise WorkerTimeout(*error.args) from None
        finally:
            self._hand_on()
        for warning in warnings:
            warn(warning)
        return answer, results

    def buffer(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if not (self._memory and self._memory.has_room):
            return np.zeros(shape, dtype)
        return np.ndarray(shape, dtype, self._memory.buffer(math.prod(shape) * dtype.itemsize))

    def close(self) -> None:
        """Workers that are busy end when their request does."""
        self._is_closed = True
        with (lease := threading.Lock()):
            shielded(partial(_vacate, list(iter(partial(self._claim, lease), None))))

    def _warm_up_all(
        self, lease: threading.Lock, inputs: Sequence[Any], context: CallContext
    ) -> None:
        for post in [self._take(lease, UNLIMITED) for _ in self._posts]:
            for warning in self._ask(post, ("warm_up",), inputs, context).warnings:
                warn(warning)

    def _ask(
        self, post: _Post, request: Sequence[Any], inputs: Sequence[Any], context: CallContext
    ) -> Reply:
        causes: list[str] = []
        is_load = request[0] == "load"
        while len(causes) < 2:
            try:
                if not (post.process and post.process.is_ready and (post.is_loaded or is_load)):
                    self._replace(post, loads=not is_load)
                assert post.process
                context = context.renewed() if causes else context
                context.check()
                reply = post.process.ask(request, inputs, context)
                post.is_loaded = True
                return reply
            except Lost as cause:
                causes.append(str(cause))
                logger.warning("worker %d was lost (%s), and is replaced", post.number, causes[-1])
        kind = WorkerTimeout if context.has_run_out else BackendError
        raise kind(f"two workers were lost to one request: {', and then '.join(causes)}")

    def _replace(self, post: _Post, loads: bool) -> None:
        try:
            post.fill(self._memory)
            if loads:
                assert post.process
                post.process.ask(post.load, (), UNLIMITED)
                post.is_loaded = True
        except BaseException:
            post.vacate()
            raise

    def _take(self, lease: threading.Lock, context: CallContext) -> _Post:
        if post := self._claim(lease):
            return post
        while not (post := self._claim(lease)):
            self._returned.wait()
            context.check()
        if self._first_free():
            self._returned.ring()  # Two that came back at once have woken only one caller.
        return post

    def _claim(self, lease: threading.Lock) -> _Post | None:
        with self._choosing:
            if post := self._first_free():
                post.lease = lease
        return post

    def _first_free(self) -> _Post | None:
        """So a lone caller keeps one worker's caches warm."""
        for post in self._posts:
            if not post.lease.locked():
                return post
        return None

    def _hand_on(self) -> None:
        if self._is_closed:
            self.close()
        self._returned.ring()

    def _reset(self) -> None:
        """A forked child starts workers of its own, when it needs them."""
        for post in self._posts:
            if post.process:
                post.process.disown()
            post.process, post.lease = None, threading.Lock()
        self._memory = SharedMemory.create(len(self._posts), memory_bytes())
        # It is reentrant, since a signal handler may close the model.
        self._choosing, self._returned = threading.RLock(), Alarm()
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
