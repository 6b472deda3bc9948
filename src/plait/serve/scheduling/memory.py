"""The budget for what requests hold while they are read, queued and answered."""

from __future__ import annotations

import threading
from typing import Self

from plait.serve.refusals import overloaded, too_large
from plait.support.text_tables import size

# A connection's buffers, and the objects of its request.
_OF_ANY_REQUEST = 32 << 10


class MemoryBudget:
    def __init__(self, limit: int) -> None:
        self.limit, self.used, self.lock = limit, 0, threading.Lock()


class Claim:
    """One request's part of it."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._bytes, self._is_over = budget, 0, False

    def add(self, count: int) -> None:
        budget = self._budget
        count += 0 if self._bytes else _OF_ANY_REQUEST
        if self._bytes + count > budget.limit:
            raise too_large(
                f"the request and its results would take {size(self._bytes + count)}, but all "
                f"requests together may take {size(budget.limit)}: divide it"
            )
        with budget.lock:
            # A thread may still be preparing a request whose client has left.
            if self._is_over or budget.used + count > budget.limit:
                raise overloaded("other requests hold its memory")
            budget.used += count
            self._bytes += count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._budget.lock:
            self._budget.used -= self._bytes
            self._is_over = True
