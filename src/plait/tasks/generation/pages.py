"""The memory of the KV cache. Sequences take pages as they grow, and share those of a prefix."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from plait.ir import Array, DType
from plait.support.host_memory import allocate
from plait.support.limits import require_memory

_FIRST_CAPACITY = 16


class PagePool:
    """The system provides a page's memory only once it is written, so spare capacity is free."""

    def __init__(self, page_shape: tuple[int, ...], dtype: DType) -> None:
        self.cache: Array = np.empty((0, *page_shape), dtype)
        self._page_bytes = math.prod(page_shape) * dtype.itemsize
        self._users: Counter[int] = Counter()

    @property
    def in_use(self) -> int:
        return len(self._users)

    def take(self) -> int:
        """The lowest that is free, since that one's memory is likely to be there already."""
        page = next(number for number in range(self.in_use + 1) if number not in self._users)
        require_memory((page + 1) * self._page_bytes, "the KV cache")
        if page == len(self.cache):
            self._grow()
        self._users[page] = 1
        return page

    def copy_of(self, page: int) -> int:
        copy = self.take()
        self.cache[copy] = self.cache[page]
        return copy

    def share(self, pages: Iterable[int]) -> None:
        self._users.update(pages)

    def release(self, pages: Iterable[int]) -> None:
        self._users -= Counter(pages)

    def _grow(self) -> None:
        old, capacity = self.cache, max(2 * len(self.cache), _FIRST_CAPACITY)
        memory = allocate(capacity * self._page_bytes).view(old.dtype)
        grown = memory.reshape(capacity, *old.shape[1:])
        grown[: len(old)] = old
        self.cache = grown
