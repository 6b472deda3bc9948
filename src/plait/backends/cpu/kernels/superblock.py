"""Decodes block-quantised weights in registers, by their encoding's description.

A panel holds one row of weights in each lane. It is the file's own bytes, with the rows
interleaved element by element, so packing is a transposition and takes no more memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import accumulate, pairwise
from operator import add, or_

import numpy as np

from plait.backends.cpu.dsl import Expr, Index, Kernel, View
from plait.backends.cpu.kernels.conversion import widen
from plait.ir import F32, I32
from plait.ops.encodings import HALF, Bits, Encoding, Field

_EACH_BYTE = 0x01010101
# Times four adjacent bits, this puts a copy of each at the bottom of its own byte.
_SPREAD = 0x00204081
# So many levels of 2, 4 or 8 bits fill whole words.
_RUN = 16


@cache
def word_order(encoding: Encoding) -> tuple[int, ...]:
    """The numbers of a superblock's weights, in fours whose levels lie a byte apart.

    Activations are put in the same order. It moves none out of its run of 16.
    """
    starts = [number[0].start for number in encoding.layout.levels.numbers]
    by_place = sorted(range(len(starts)), key=lambda i: (i // 16, starts[i] // 32, starts[i] % 8))
    return tuple(by_place)


def zero_of(encoding: Encoding) -> int:
    """Of the levels as `Superblock` gives them, which is without a sign."""
    levels = encoding.layout.levels
    return encoding.layout.zero + (levels.is_signed << levels.width - 1)


class Superblock:
    """One of each row of a panel, or with a `lane` that of one row."""

    def __init__(
        self, k: Kernel, encoding: Encoding, memory: View, lane: Index | None = None
    ) -> None:
        self._k, self._encoding, self._layout, self._lane = k, encoding, encoding.layout, lane
        segments = self._layout.segments
        starts = accumulate((segment.size * k.lanes for segment in segments), initial=0)
        self._views = [
            memory.offset(start).of_type(segment.dtype)
            for start, segment in zip(starts, segments, strict=False)
        ]
        self._floats: dict[int, Expr] = {}

    def levels(self, block: int, word: int) -> Expr:
        """Four of them, one in each byte."""
        first, field = block * self._layout.block + 4 * word, self._layout.levels
        four = [field.numbers[i] for i in word_order(self._encoding)[first : first + 4]]
        below = accumulate((bits.width for bits in four[0]), initial=0)
        levels = reduce(or_, map(self._in_bytes, zip(*four, strict=True), below))
        return levels ^ _int32(_EACH_BYTE << field.width - 1) if field.is_signed else levels

    def level(self, number: int, words_on: Index = 0) -> Expr:
        """As a float, with its sign if it has one. It may be read some words further on."""
        return self._step(self._layout.levels, number, words_on)

    def scale(self, block: int) -> Expr:
        scale, steps = self._float(self._layout.scale), self._layout.scale_steps
        return scale * self._step(steps, block) if steps else scale

    def minimum(self, block: int) -> Expr | None:
        if self._layout.minimum is None:
            return None
        minimum, steps = self._float(self._layout.minimum), self._layout.minimum_steps
        return -minimum * self._step(steps, block) if steps else minimum

    def _in_bytes(self, four: Sequence[Bits], up: int) -> Expr:
        (word, shift), width = self._holding(four[0]), four[0].width
        mask = _int32(((1 << width) - 1) * _EACH_BYTE << up)
        gaps = {later.start - bits.start for bits, later in pairwise(four)}
        if gaps == {1}:
            return ((word >> shift) & 15) * _int32(_SPREAD << up) & mask
        assert gaps == {8} and shift < 8
        return (word >> shift - up if shift >= up else word << up - shift) & mask

    def _step(self, field: Field, number: int, words_on: Index = 0) -> Expr:
        pieces = field.numbers[number]
        if field.is_signed:
            (bits,) = pieces
            word, shift = self._holding(bits, words_on)
            return ((word << 32 - shift - bits.width) >> 32 - bits.width).astype(F32)
        whole = []
        for bits, up in zip(pieces, accumulate((x.width for x in pieces), initial=0), strict=False):
            word, shift = self._holding(bits, words_on)
            whole.append(((word >> shift) & (1 << bits.width) - 1) << up)
        return reduce(or_, whole).astype(F32)

    def _holding(self, bits: Bits, words_on: Index = 0) -> tuple[Expr, int]:
        """The element that holds them as an int32, and where in it they start."""
        number, shift = divmod(bits.start, 8 * self._views[bits.segment].dtype.itemsize)
        return self._element(bits.segment, number, words_on).astype(I32), shift

    def _float(self, segment: int) -> Expr:
        if segment not in self._floats:
            stored = self._element(segment, 0)
            is_half = stored.dtype == HALF
            self._floats[segment] = widen(self._k, stored, np.dtype("f2")) if is_half else stored
        return self._floats[segment]

    def _element(self, segment: int, number: int, further: Index = 0) -> Expr:
        view, start = self._views[segment].offset(further * self._k.lanes), number * self._k.lanes
        return view.vector(start) if self._lane is None else view[self._lane + start]


def float_weights(
    k: Kernel, encoding: Encoding, panels: Sequence[Superblock]
) -> Iterator[tuple[Index, int, list[Expr]]]:
    """Each weight of some panels in turn, after its place: the start of a run, and where in that.

    Levels that lie in order are taken in a loop, so that the code does not grow with the block.
    """
    layout = encoding.layout
    run = _RUN if _lie_in_order(layout.levels) else layout.block
    for block, first in enumerate(range(0, encoding.superblock, layout.block)):
        lines: list[tuple[Superblock, Expr, Expr | int]] = []
        for panel in panels:
            scale, minimum = panel.scale(block), panel.minimum(block)
            terms = [scale * -layout.zero] if layout.zero else []
            terms += [] if minimum is None else [minimum]
            lines.append((panel, scale, reduce(add, terms) if terms else 0))
        for number in k.range(layout.block // run):
            words_on = number * (run * layout.levels.width // 32)
            for i in range(run):
                weights = [
                    k.fma(panel.level(first + i, words_on), scale, offset)
                    for panel, scale, offset in lines
                ]
                yield number * run + first, i, weights


def _lie_in_order(levels: Field) -> bool:
    segment, width = levels.numbers[0][0].segment, levels.width
    return all(bits == (Bits(segment, i * width, width),) for i, bits in enumerate(levels.numbers))


def _int32(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31
