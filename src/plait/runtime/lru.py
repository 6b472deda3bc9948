"""The cache of everything that depends on a call's signature."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

# How many signatures keep their plans, in each cache.
SIGNATURES = 256

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class Lru(Generic[Key, Item]):
    """Makes each item once, however many threads ask, and drops the least recently used.

    A hit takes no lock, and nobody waits for the making of another key's item.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity or SIGNATURES
        self._items: OrderedDict[Key, Item] = OrderedDict()
        self._makers: dict[tuple[int, Key], threading.Lock] = {}

    def get(self, key: Key, make: Callable[[Key], Item]) -> Item:
        try:
            self._items.move_to_end(key)
            return self._items[key]
        except KeyError:
            pass
        # A forked child has none of the threads that held its parent's locks.
        claim = os.getpid(), key
        with self._makers.setdefault(claim, threading.Lock()):
            try:
                with suppress(KeyError):
                    return self._items[key]
                self.put(key, item := make(key))
                return item
            finally:
                self._makers.pop(claim, None)

    def __contains__(self, key: Key) -> bool:
        return key in self._items

    def values(self) -> list[Item]:
        return list(self._items.copy().values())

    def recipe(self) -> Sequence[object]:
        return Lru, self._capacity

    def put(self, key: Key, item: Item) -> None:
        self._items[key] = item
        while len(self._items) > self._capacity:
            self._items.popitem(last=False)
