"""Reads a flatbuffer that nobody vouches for: each offset and length is checked as it is used."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np

from plait.ir import Array
from plait.support.errors import ModelError
from plait.support.limits import require_memory

# Offsets may share a target, so a small file can describe far more than it holds. A real one is
# read about once.
_READS_PER_BYTE = 8


def damaged(what: str) -> ModelError:
    return ModelError(f"the TFLite model is damaged: {what}")


class Flatbuffer:
    def __init__(self, content: bytes, is_vetted: bool = False) -> None:
        """One that `is_vetted` has been read through already, and may be read again and again."""
        self.content = content
        self._allowance = math.inf if is_vetted else _READS_PER_BYTE * len(content) + (1 << 16)
        self._expanded = 0

    @property
    def root(self) -> Table:
        return Table(self, self.target(0))

    def spend(self, count: int) -> None:
        self._allowance -= count
        if self._allowance < 0:
            raise damaged("it describes far more than it holds")

    def hold(self, data: Array) -> None:
        """Count a constant against the memory limit, unless it is the file's own bytes."""
        if not np.may_share_memory(data, np.frombuffer(self.content, np.uint8)):
            self._expanded += data.nbytes
            require_memory(self._expanded, "the model's sparse and packed tensors")

    def number(self, code: str, position: int) -> Any:
        """`code` is a letter of the `struct` module."""
        self._require(position, struct.calcsize(code))
        return struct.unpack_from("<" + code, self.content, position)[0]

    def array(self, code: str, position: int, count: int) -> Array:
        """A read-only view."""
        dtype = np.dtype("<" + code)
        self._require(position, count * dtype.itemsize)
        return np.frombuffer(self.content, dtype, count, position)

    def target(self, position: int) -> int:
        return position + int(self.number("I", position))

    def _require(self, position: int, size: int) -> None:
        if position < 0 or position + size > len(self.content):
            total = len(self.content)
            raise damaged(f"{size} bytes at offset {position} are outside its {total} bytes")


class Table:
    """Fields go by their slots, which count from zero in the schema's order."""

    def __init__(self, buffer: Flatbuffer, position: int) -> None:
        self._buffer, self._position = buffer, position
        self._layout = position - buffer.number("i", position)
        self._slots = buffer.number("H", self._layout) // 2 - 2
        buffer.spend(16)

    def number(self, slot: int, code: str, default: float = 0) -> Any:
        position = self._field(slot)
        return self._buffer.number(code, position) if position else default

    def view(self, slot: int, code: str) -> Array:
        """A vector, in place. One that is absent is empty."""
        return self._buffer.array(code, *self._vector(slot))

    def array(self, slot: int, code: str) -> Array:
        view = self.view(slot, code)
        self._buffer.spend(view.size)
        return view.copy()

    def integers(self, slot: int) -> tuple[int, ...]:
        return tuple(self.array(slot, "i").tolist())

    def text(self, slot: int) -> str:
        return self.array(slot, "B").tobytes().decode(errors="replace")

    def table(self, slot: int) -> Table | None:
        position = self._field(slot)
        return Table(self._buffer, self._buffer.target(position)) if position else None

    def tables(self, slot: int) -> list[Table]:
        start, count = self._vector(slot)
        offsets = self._buffer.array("I", start, count).tolist()
        return [Table(self._buffer, start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def _field(self, slot: int) -> int:
        """Where it lies, or zero if it is absent."""
        offset = self._buffer.number("H", self._layout + 4 + 2 * slot) if slot < self._slots else 0
        return self._position + offset if offset else 0

    def _vector(self, slot: int) -> tuple[int, int]:
        if not (position := self._field(slot)):
            return 0, 0
        start = self._buffer.target(position)
        return start + 4, self._buffer.number("I", start)
