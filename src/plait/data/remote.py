"""`map(processes=True)`: each of the stage's threads has a process do its work."""

from __future__ import annotations

import io
import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from plait.data.node import StageNode, discount
from plait.data.stage import Stopped
from plait.data.stages.function import Function
from plait.support.call_context import UNLIMITED, CallContext
from plait.support.errors import BackendError, InputError, warn
from plait.support.interrupts import reraise_interrupt, shielded
from plait.support.processes.process import Lost, Process
from plait.support.processes.shared import SharedMemory
from plait.support.stateful_calls import stateful_calls


class Processes:
    def __init__(self, node: StageNode) -> None:
        self._node, self._is_closed = node, False
        self._idle: list[Process] = []
        # With the function that each has.
        self._all: dict[Process, bytes | None] = {}

    @staticmethod
    def pickled(function: Function) -> bytes:
        try:
            return pickle.dumps(function)
        except Exception as error:
            reraise_interrupt(error)
            raise InputError(f"{function.name} cannot be sent to a process: {error}") from None

    def apply(self, function: bytes, element: Any) -> Any:
        process = self._prepared(function)
        try:
            (failure, form, cpu, calls), results = self._ask(
                process, "apply", *_taken_apart(element)
            )
            results = [x.copy() if type(x) is np.ndarray else x for x in results]
        finally:
            if process.is_ready:
                self._idle.append(process)
        discount(0, -cpu)
        self._node.remote_cpu += cpu
        stateful_calls.count += calls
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
        except IndexError as error:
            reraise_interrupt(error)
            process = self._started()
        if self._is_closed:
            raise Stopped
        if self._all[process] != function:
            self._ask(process, "load", function, ())
            self._all[process] = function
            discount(time.perf_counter() - start)
        return process

    def _started(self) -> Process:
        """It is listed first, so either `close` finds it or it finds that all is closed."""
        process = Process(f"{__name__}:Applier", shielded(partial(SharedMemory.create, 1)))
        self._all[process] = None
        if not self._is_closed:
            with suppress(Lost):
                process.start()
        return process

    def _ask(self, process: Process, method: str, argument: Any, tensors: Sequence[Any]) -> Any:
        try:
            answer, results, warnings = process.ask((method, argument), tensors, UNLIMITED)
        except Lost as cause:
            raise BackendError(f"the process that ran the function was lost: {cause}") from None
        for warning in warnings:
            warn(warning)
        return answer, results


class Applier:
    """What runs in each process."""

    def load(
        self, _: Sequence[Any], context: CallContext, function: bytes
    ) -> tuple[Any, Sequence[Any]]:
        self._function: Callable[[Any], Any] = pickle.loads(function).call
        return None, ()

    def apply(
        self, inputs: Sequence[Any], context: CallContext, form: Any
    ) -> tuple[Any, Sequence[Any]]:
        start, calls, failure = time.process_time(), stateful_calls.count, None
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
        cpu = time.process_time() - start
        return (failure, parts[0], cpu, stateful_calls.count - calls), parts[1]


def _taken_apart(element: Any) -> tuple[bytes, list[Any]]:
    """All but its arrays as a pickle, and the arrays, which go through shared memory."""
    pickler = _Pickler(form := io.BytesIO())
    pickler.dump(element)
    return form.getvalue(), pickler.arrays


def _put_together(form: bytes, arrays: Sequence[Any]) -> Any:
    return _Unpickler(form, arrays).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It finds the arrays in any container, and every container keeps its type."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.arrays: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not np.ndarray or value.dtype.hasobject:
            return super().reducer_override(value)
        self.arrays.append(value)
        return _Array, (len(self.arrays) - 1,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, form: bytes, arrays: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(form))
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        is_array = (module, name) == (__name__, _Array.__name__)
        return self._arrays.__getitem__ if is_array else super().find_class(module, name)


class _Array:
    """Marks where one was, with its number."""


def _restored(content: bytes, text: str) -> BaseException:
    try:
        error: BaseException = pickle.loads(content)
    except Exception as failure:  # Many classes of errors do not survive pickling.
        reraise_interrupt(failure)
        error = RuntimeError(text.strip().splitlines()[-1])
    error.add_note(f"In the process that ran the function:\n{text.rstrip()}")
    return error
