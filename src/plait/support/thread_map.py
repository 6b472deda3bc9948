"""Shares a list of jobs among threads, where `ThreadPoolExecutor` would fail while Python exits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Thread
from typing import TypeVar

from plait.support.interrupts import shielded

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """After an error or an interrupt, the jobs that have begun are finished and no others begin."""
    pending = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while True:
            try:
                number, item = pending.popleft()
            except IndexError:
                return
            try:
                results[number] = function(item)
            except BaseException as error:
                errors[number] = error
                pending.clear()

    def share() -> None:
        started = []
        with suppress(RuntimeError):  # If no more can start, fewer do the work.
            for _ in range(min(threads, len(pending)) - 1):
                (thread := Thread(target=work, name="plait-map")).start()
                started.append(thread)
        work()
        for thread in started:
            thread.join()

    shielded(share, pending.clear)
    if errors:
        try:
            raise errors[min(errors)]
        finally:
            errors.clear()  # Their tracebacks refer to it.
    return [results[number] for number in range(len(results))]
