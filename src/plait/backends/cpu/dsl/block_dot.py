"""The sum over one block of unsigned levels times int8 activations, four to a word.

It is exact, and so the same on every target.
"""

from __future__ import annotations

import numpy as np

from plait.backends.cpu.dsl import packed
from plait.backends.cpu.dsl.expr import Expr
from plait.backends.cpu.dsl.function import Function
from plait.backends.cpu.target import Target
from plait.ir import I32

_INT16, _LOW_NIBBLES = np.dtype(np.int16), 0x0F0F0F0F


def planes(target: Target, bits: int) -> int:
    """Only VNNI takes whole unsigned bytes. Elsewhere they are multiplied as two nibbles."""
    dot = target.dot("i8")
    return 1 if bits < 8 or (dot and dot.unsigned_left) else 2


def plane(levels: Expr, number: int, count: int) -> Expr:
    return levels if count == 1 else (levels >> 4 * number) & _LOW_NIBBLES


class BlockDot:
    """It is traced in line, with each plane's words in turn."""

    def __init__(self, f: Function, bits: int) -> None:
        self._f, self._total = f, f.lift(0, I32).spread(f.lanes)
        self._pairs = None if f.target.dot("i8") else f.target.dot("u8")
        # How many products of pairs a lane of 16 bits can sum.
        largest = (1 << bits // planes(f.target, bits)) - 1
        self._room = np.iinfo(_INT16).max // (2 * largest * 127)
        self._pending: Expr | None = None
        self._count = self._plane = 0

    def add(self, levels: Expr, activations: Expr, plane: int = 0) -> None:
        if plane != self._plane or self._count == self._room:
            self._flush()
        self._plane = plane
        if self._pairs:
            products = packed.pair_products(self._pairs, levels, activations)
            self._pending = products if self._pending is None else self._pending + products
            self._count += 1
            return
        so_far = (
            self._f.lift(0, I32).spread(self._f.lanes) if self._pending is None else self._pending
        )
        read_as = self._f.target.byte_type(np.dtype(np.uint8))
        self._pending = packed.dot(so_far, levels, activations, read_as)

    def result(self) -> Expr:
        self._flush()
        return self._total

    def _flush(self) -> None:
        if self._pending is None:
            return
        weight = 1 << 4 * self._plane
        if self._pairs:
            both = self._f.lift(weight * 0x10001, I32).spread(self._f.lanes)
            self._total = packed.short_fma(self._pending.regrouped(I32), both, self._total)
        else:
            self._total += self._pending * weight
        self._pending, self._count = None, 0
