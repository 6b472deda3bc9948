"""Hands a turn's results to the event loops that wait for them, and wakes each loop only once."""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

Delivery = tuple[AbstractEventLoop, Callable[[], None]]


def deliver(deliveries: Iterable[Delivery]) -> None:
    by_loop = defaultdict(list)
    for loop, callback in deliveries:
        by_loop[loop].append(callback)
    for loop, callbacks in by_loop.items():
        with suppress(RuntimeError):  # The loop is closed, so nobody waits.
            loop.call_soon_threadsafe(_call_all, callbacks)


def _call_all(callbacks: Iterable[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
