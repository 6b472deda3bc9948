"""`map(processes=True)`: each of the stage's threads has a process do its work."""

from __future__ import annotations

import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np

from plait.backends.watch import UNWATCHED, Watch
from plait.data.elements import leaves, map_leaves
from plait.data.node import Node, discount
from plait.data.stage import Stopped
from plait.data.stages.function import Function
from plait.errors import BackendError, InputError, warn
from plait.processes.process import Lost, Process
from plait.processes.shared import SharedMemory


class Processes:
    def __init__(self, node: Node) -> None:
        self._node, self._is_closed = node, False
        self._idle: list[Process] = []
        # With the function that each has.
        self._all: dict[Process, bytes | None] = {}

    @staticmethod
    def pickled(function: Function) -> bytes:
        try:
            return pickle.dumps(function)
        except Exception as error:
            raise InputError(f"{function.name} cannot be sent to a process: {error}") from None

    def apply(self, function: bytes, element: Any) -> Any:
        process = self._prepared(function)
        try:
            (failure, form, cpu), results = self._ask(process, "apply", *_taken_apart(element))
            results = [x.copy() if type(x) is np.ndarray else x for x in results]
        finally:
            if process.is_alive:
                self._idle.append(process)
        discount(0, -cpu)
        self._node.remote_cpu += cpu
        if failure:
            raise _restored(*failure)
        return _put_together(form, results)

    def close(self) -> None:
        self._is_closed = True
        for process in list(self._all):
            process.kill()

    def _prepared(self, function: bytes) -> Process:
        start = time.perf_counter()
        try:
            process = self._idle.pop()
        except IndexError:
            process = Process(f"{__name__}:Applier", SharedMemory.create(1))
            self._all[process] = None
        if self._is_closed:
            process.kill()
            raise Stopped
        if self._all[process] != function:
            self._ask(process, "load", function, ())
            self._all[process] = function
            discount(time.perf_counter() - start)
        return process

    def _ask(self, process: Process, method: str, argument: Any, tensors: Sequence[Any]) -> Any:
        try:
            answer, results, warnings = process.ask((method, argument), tensors, UNWATCHED)
        except Lost as cause:
            raise BackendError(f"the process that ran the function was lost: {cause}") from None
        for warning in warnings:
            warn(warning)
        return answer, results


class Applier:
    """What runs in each process."""

    def load(self, _: Sequence[Any], watch: Watch, function: bytes) -> tuple[Any, Sequence[Any]]:
        self._function: Callable[[Any], Any] = pickle.loads(function).call
        return None, ()

    def apply(self, inputs: Sequence[Any], watch: Watch, form: Any) -> tuple[Any, Sequence[Any]]:
        start, failure = time.process_time(), None
        try:
            # Copies, since the function may keep its argument or return it.
            owned = [x.copy() if type(x) is np.ndarray else x for x in inputs]
            result = self._function(_put_together(form, owned))
            parts = _taken_apart(result)
        except Exception as error:
            content = b""
            with suppress(Exception):
                content = cloudpickle.dumps(error)
            failure, parts = (content, traceback.format_exc()), _taken_apart(None)
        return (failure, parts[0], time.process_time() - start), parts[1]


def _taken_apart(element: Any) -> tuple[bytes, list[Any]]:
    """All but its arrays as a pickle, and the arrays, which go through shared memory."""
    arrays = [leaf for leaf in leaves(element) if type(leaf) is np.ndarray]
    rest = map_leaves(lambda leaf: _Array if type(leaf) is np.ndarray else leaf, element)
    return cloudpickle.dumps(rest), arrays


def _put_together(form: bytes, arrays: Sequence[Any]) -> Any:
    remaining = iter(arrays)
    return map_leaves(lambda leaf: next(remaining) if leaf is _Array else leaf, pickle.loads(form))


class _Array:
    """Marks where one was."""


def _restored(content: bytes, text: str) -> BaseException:
    try:
        error: BaseException = pickle.loads(content)
    except Exception:  # Many classes of errors do not survive pickling.
        error = RuntimeError(text.strip().splitlines()[-1])
    error.add_note(f"In the process that ran the function:\n{text.rstrip()}")
    return error
