"""How block-quantised weights are stored. Kernels and decompositions are both derived from this.

A row of weights is a run of superblocks, each of which is a few segments of bits. Each `block` of
weights shares a scale and a minimum:

    weight = scale * scale_step * (level - zero) ± minimum * minimum_step
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from plait.ir import F32, Array, DType

T = TypeVar("T")

# A float16 is held as its bits, so that no pass widens it.
BYTE, HALF, WORD = (np.dtype(kind) for kind in (np.uint8, np.uint16, np.uint32))


class Segment(NamedTuple):
    dtype: DType
    length: int = 1

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.length


class Bits(NamedTuple):
    """They lie within one element of their segment."""

    segment: int
    start: int
    width: int


@dataclass(frozen=True)
class Field:
    """Small integers, each put together from some bits, the lowest first."""

    numbers: tuple[tuple[Bits, ...], ...]
    is_signed: bool = False

    @property
    def width(self) -> int:
        return sum(bits.width for bits in self.numbers[0])


@dataclass(frozen=True)
class Layout:
    segments: tuple[Segment, ...]
    levels: Field
    block: int
    zero: int = 0
    scale: int = 0  # The number of its segment, as is `minimum`.
    scale_steps: Field | None = None
    minimum: int | None = None
    minimum_steps: Field | None = None  # With these, the minimum is subtracted.


@dataclass(frozen=True)
class Encoding:
    name: str
    layout: Layout = field(compare=False, repr=False)

    @property
    def superblock(self) -> int:
        return len(self.layout.levels.numbers)

    @property
    def size(self) -> int:
        """Of a superblock, in bytes."""
        return sum(segment.size for segment in self.layout.segments)

    def matrices(self, segments: Sequence[T]) -> list[Sequence[T]]:
        """From the segments of several, those of each."""
        count = len(self.layout.segments)
        return [segments[start : start + count] for start in range(0, len(segments), count)]

    def split(self, rows: Array) -> list[Array]:
        """From rows of bytes, a view of each segment as [rows, superblocks, length]."""
        record = [("", segment.dtype, (segment.length,)) for segment in self.layout.segments]
        records = rows.view(record)
        return [records[name] for name in records.dtype.names or ()]


def _field(count: int, place: Callable[[int], list[Bits]], is_signed: bool = False) -> Field:
    return Field(tuple(tuple(place(number)) for number in range(count)), is_signed)


def _nibble(segment: int, number: int, run: int) -> Bits:
    """Each `run` of bytes holds so many numbers in its low halves, and the next in the high."""
    which, byte = divmod(number, run)
    return Bits(segment, 8 * (which // 2 * run + byte) + 4 * (which % 2), 4)


def _k_steps(first: int) -> Field:
    """Twelve bytes hold eight scales and eight minimums of six bits. `first` is 0 or 4."""

    def place(j: int) -> list[Bits]:
        if j < 4:
            return [Bits(2, 8 * (first + j), 6)]
        return [Bits(2, 8 * (j + 4) + first, 4), Bits(2, 8 * (first + j - 4) + 6, 2)]

    return _field(8, place)


def _k_layout(*planes: Segment, levels: Field) -> Layout:
    segments = (_ONE_HALF, _ONE_HALF, Segment(WORD, 3), *planes)
    return Layout(
        segments, levels, 32, scale_steps=_k_steps(0), minimum=1, minimum_steps=_k_steps(4)
    )


def _q6_level(i: int) -> list[Bits]:
    return [_nibble(0, i, 64), Bits(1, 8 * (i // 128 * 32 + i % 32) + 2 * (i % 128 // 32), 2)]


_ONE_HALF = Segment(HALF)
_FOUR, _FIVE = (Segment(WORD, 4),), (Segment(WORD), Segment(WORD, 4))


@cache
def ggml_encodings() -> dict[str, Encoding]:
    """Those of GGUF files, by their names there."""
    layouts = {
        "Q8_0": Layout(
            (_ONE_HALF, Segment(WORD, 8)), _field(32, lambda i: [Bits(1, 8 * i, 8)], True), 32
        ),
        "Q4_0": Layout((_ONE_HALF, *_FOUR), _field(32, lambda i: [_nibble(1, i, 16)]), 32, zero=8),
        "Q4_1": Layout(
            (_ONE_HALF, _ONE_HALF, *_FOUR), _field(32, lambda i: [_nibble(2, i, 16)]), 32, minimum=1
        ),
        "Q5_0": Layout(
            (_ONE_HALF, *_FIVE),
            _field(32, lambda i: [_nibble(2, i, 16), Bits(1, i, 1)]),
            32,
            zero=16,
        ),
        "Q5_1": Layout(
            (_ONE_HALF, _ONE_HALF, *_FIVE),
            _field(32, lambda i: [_nibble(3, i, 16), Bits(2, i, 1)]),
            32,
            minimum=1,
        ),
        "Q4_K": _k_layout(Segment(WORD, 32), levels=_field(256, lambda i: [_nibble(3, i, 32)])),
        "Q5_K": _k_layout(
            Segment(WORD, 8),
            Segment(WORD, 32),
            levels=_field(256, lambda i: [_nibble(4, i, 32), Bits(3, 8 * (i % 32) + i // 32, 1)]),
        ),
        "Q6_K": Layout(
            (Segment(WORD, 32), Segment(WORD, 16), Segment(WORD, 4), _ONE_HALF),
            _field(256, _q6_level),
            16,
            zero=32,
            scale=3,
            scale_steps=_field(16, lambda j: [Bits(2, 8 * j, 8)], True),
        ),
    }
    return {name: Encoding(name, layout) for name, layout in layouts.items()}


@cache
def nbits_encoding(
    bits: int, block: int, has_zero_points: bool, scale: DType = F32, point: DType = BYTE
) -> Encoding:
    """ONNX Runtime's: a scale, the levels in order, and optionally a zero point.

    A `point` of float32 is held times minus the scale, which makes it a minimum.
    """
    segments = Segment(scale), Segment(WORD, block * bits // 32)
    levels = _field(block, lambda i: [Bits(1, bits * i, bits)])
    name = f"{bits} bits in blocks of {block}, with float{8 * scale.itemsize} scales"
    if not has_zero_points:
        return Encoding(name, Layout(segments, levels, block, zero=1 << bits - 1))
    layout = Layout((*segments, Segment(point)), levels, block, minimum=2)
    if point == F32:
        return Encoding(f"{name} and minimums", layout)
    points = _field(1, lambda _: [Bits(2, 0, 8)])
    return Encoding(f"{name} and zero points", replace(layout, minimum=0, minimum_steps=points))
