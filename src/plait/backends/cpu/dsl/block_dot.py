"""The sum over one block of levels times int8 activations, four to a word.

It is exact on every target. Levels come without a sign, and are multiplied less their `offset`.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from plait.backends.cpu.dsl import packed
from plait.backends.cpu.dsl.expr import Expr
from plait.backends.cpu.dsl.function import Function
from plait.backends.cpu.dsl.view import View
from plait.backends.cpu.target import Target
from plait.ir import I32

_INT8, _UINT8, _INT16 = (np.dtype(kind) for kind in (np.int8, np.uint8, np.int16))
_LOW_NIBBLES = 0x0F0F0F0F


def offset(target: Target, bits: int) -> int:
    """Where both factors are signed, levels that fill their bytes are moved into that range."""
    dot = target.dot("i8")
    is_signed = not dot.unsigned_left if dot else not target.dots
    return 128 if is_signed and bits == 8 else 0


def planes(target: Target, bits: int) -> int:
    """Two products of whole bytes could overflow their sum in 16 bits, so they go as nibbles."""
    return 1 if bits < 8 or target.dot("i8") or offset(target, bits) else 2


def plane(levels: Expr, number: int, bits: int) -> Expr:
    """As `BlockDot` takes them."""
    target = levels.f.target
    if offset(target, bits):
        return levels ^ packed.SIGN_BITS
    return levels if planes(target, bits) == 1 else (levels >> 4 * number) & _LOW_NIBBLES


def in_every_lane(activations: View, word: int) -> Expr:
    """The signed dot product reads any lane of a register, so one load serves several words."""
    lanes, dot = activations.f.lanes, activations.f.target.dot("i8")
    if dot and not dot.unsigned_left:
        several = activations.vector(word - word % lanes)
        return several.shuffle(several, [word % lanes] * lanes)
    return activations[word].spread(lanes)


class BlockDot:
    """It is traced in line, with each plane's words in turn."""

    def __init__(self, f: Function, bits: int, chains: int = 1) -> None:
        """With few other sums to hide its latency, the unsigned dot product wants more `chains`."""
        target, dot = f.target, f.target.dot("i8")
        self._f, self._zeros = f, f.lift(0, I32).spread(f.lanes)
        self._pairs = None if dot else target.dot("u8")
        self._total = self._zeros
        self._pending: list[Expr] = []
        self._chains = chains if dot and dot.unsigned_left else 1
        self._count = self._plane = 0
        # How many words a lane of 16 bits can sum, where the products are that narrow.
        largest = offset(target, bits) or (1 << bits // planes(target, bits)) - 1
        room = np.iinfo(np.int16).max // (largest * 127)
        self._room = room // 2 if self._pairs else None if target.dots else room

    def add(self, levels: Expr, activations: Expr, plane: int = 0) -> None:
        if plane != self._plane or self._count == self._room:
            self._flush()
        self._plane = plane
        self._count += 1
        so_far = self._pending.pop(0) if len(self._pending) == self._chains else None
        if self._room is None:
            start = self._zeros if so_far is None else so_far
            read_as = self._f.target.byte_type(_UINT8)
            total = packed.dot(start, levels, activations, read_as)
            self._pending.append(
                total.pinned()
                if self._f.target.registers < 32 and self._f.target.dot("i8")
                else total
            )
            return
        if self._pairs:
            products = packed.pair_products(self._pairs, levels, activations)
        else:
            x, y = (words.regrouped(_INT8).astype(_INT16) for words in (levels, activations))
            products = x * y
        total = products if so_far is None else so_far + products
        self._pending.append(total.pinned() if self._pairs else total)

    def result(self) -> Expr:
        self._flush()
        return self._total if self._total.lanes == self._f.lanes else _by_pairs(self._total)

    def _flush(self) -> None:
        if not self._pending:
            return
        pending, weight = reduce(Expr.__add__, self._pending), 1 << 4 * self._plane
        if self._pairs:
            both = self._f.lift(weight * 0x10001, I32).spread(self._f.lanes)
            self._total = packed.short_fma(pending.regrouped(I32), both, self._total)
        else:
            sums = pending * weight if self._room is None else _by_pairs(pending)
            self._total = sums if self._total is self._zeros else self._total + sums
        self._pending, self._count = [], 0


def _by_pairs(x: Expr) -> Expr:
    """The sums of neighbouring lanes, as int32."""
    even, odd = (x.shuffle(x, range(first, x.lanes, 2)).astype(I32) for first in range(2))
    return even + odd
