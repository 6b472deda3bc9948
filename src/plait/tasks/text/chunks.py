"""Groups a stream by the size of its items, since their count says little about memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def chunks(
    items: Iterable[T], size_of: Callable[[T], int], size: int, count: int | None = None
) -> Iterator[list[T]]:
    """Each ends with the item that brings it to `size`, or to `count` items."""
    chunk: list[T] = []
    total = 0
    for item in items:
        chunk.append(item)
        total += size_of(item)
        if total >= size or len(chunk) == count:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
