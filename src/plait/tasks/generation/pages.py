"""The memory of the KV cache. Sequences take pages as they grow, and share those of a prefix."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from plait.ir import Array, DType
from plait.support.host_memory import allocate
from plait.support.limits import require_memory

_FIRST_CAPACITY = 16


class PagePool:
    """The system provides a page's memory only once it is written, so spare capacity is free.

    A page is in use for as long as `held` lists it, so an interrupt can spoil no count.
    """

    def __init__(
        self, page_shape: tuple[int, ...], dtype: DType, held: Callable[[], set[int]]
    ) -> None:
        self.cache: Array = np.empty((0, *page_shape), dtype)
        self._page_bytes, self.held = math.prod(page_shape) * dtype.itemsize, held

    def free_page(self) -> int:
        """The lowest, since that one's memory is likely to be there already."""
        held = self.held()
        page = next(number for number in range(len(held) + 1) if number not in held)
        require_memory((page + 1) * self._page_bytes, "the KV cache")
        if page == len(self.cache):
            self._grow()
        return page

    def copy_of(self, page: int) -> int:
        copy = self.free_page()
        self.cache[copy] = self.cache[page]
        return copy

    def empty(self) -> None:
        self.cache = self.cache[:0].copy()

    def _grow(self) -> None:
        old, capacity = self.cache, max(2 * len(self.cache), _FIRST_CAPACITY)
        memory = allocate(capacity * self._page_bytes).view(old.dtype)
        grown = memory.reshape(capacity, *old.shape[1:])
        grown[: len(old)] = old
        self.cache = grown
