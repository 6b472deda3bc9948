"""Aligned host memory, and a pool of blocks that calls borrow."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_size_t
from typing import Generic, TypeVar

import numpy as np

from plait.ir import Array
from plait.plan.memory import ALIGNMENT

HUGE_PAGE = 2 << 20

_word_at, _OBJECT_HEADER = c_size_t.from_address, object.__basicsize__

Block = TypeVar("Block")


def address_of(array: Array) -> int:
    """NumPy's ABI puts it first in the object, and `array.ctypes.data` takes a microsecond."""
    return _word_at(id(array) + _OBJECT_HEADER).value


def allocate(size: int) -> Array:
    """Uninitialised bytes. NumPy asks Linux for huge pages under any block of 4 MB or more."""
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 2 else ALIGNMENT
    block = np.empty(-(-size // alignment) * alignment + alignment, np.uint8)
    start = -address_of(block) % alignment
    return block[start : start + size]


class Blocks(Generic[Block]):
    """Each call has a block to itself. All signatures share them, and they only grow."""

    def __init__(self, make: Callable[[int], Block]) -> None:
        self._make = make
        self._idle: list[tuple[int, Block]] = []
        self.give_back = self._idle.append

    def borrow(self, size: int) -> tuple[int, Block]:
        """A block's size and the block, to be given back together."""
        try:
            loan = self._idle.pop()
        except IndexError:
            return size, self._make(size)
        if loan[0] >= size:
            return loan
        del loan  # Its memory is free for the larger one.
        return size, self._make(size)
