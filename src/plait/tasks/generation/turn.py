"""The right to run the next step: a lock that neither Ctrl-C nor a fork can leave held."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable

# In seconds. An interrupt may come between the end of a turn and the news of it.
_LONGEST_WAIT = 0.1


class Turn:
    def __init__(self) -> None:
        self.reset()
        _turns.add(self)

    def reset(self) -> None:
        # Reentrant, since the collector may close a stream at any point.
        self._lock = threading.RLock()
        self._news = threading.Condition(self._lock)
        self._owner: object = None

    def take(self, work: Callable[[], None]) -> bool:
        """False if it is taken already."""
        mine = object()
        try:
            with self._lock:
                self._owner = self._owner or mine
            if self._owner is not mine:
                return False
            work()
            return True
        finally:
            # Python handles a signal only around a call, and none comes before the release.
            if self._owner is mine:
                self._owner = None
                with self._lock:
                    self._news.notify_all()

    def wait(self, has_news: Callable[[], bool]) -> None:
        with self._lock:
            if self._owner and not has_news():
                self._news.wait(_LONGEST_WAIT)


def _after_fork() -> None:
    for turn in _turns:
        turn.reset()


_turns: weakref.WeakSet[Turn] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
