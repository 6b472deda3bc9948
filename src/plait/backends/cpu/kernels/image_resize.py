"""The two passes of Pillow's resize, in its own fixed-point arithmetic, on pixels of 32 bits.

Each line of a table of taps makes one pixel: where its taps start, how many they are, and their
weights. The vectors of either pass lie across its taps, so that all lanes share each weight.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import or_

import numpy as np

from plait.backends.cpu.dsl import Expr, Function, Index, View
from plait.backends.cpu.jit import Library
from plait.backends.cpu.machine_code import object_code
from plait.backends.cpu.target import Target
from plait.ir import I32, I64, Array
from plait.support.host_memory import address_of, allocate

FRACTION_BITS = 22
_CHANNELS = 3
_ARITY = 9


class Passes:
    """Both, as machine code that releases the GIL. Each writes to a part of some `room`."""

    def __init__(self, target: Target) -> None:
        self.lanes = target.lanes
        codes = {}
        for name, body in ("horizontal", _horizontal), ("vertical", _vertical):
            f = Function(target, _ARITY)
            body(f, *f.parameters)
            codes[name] = f.finish()
        self._library = Library(object_code(codes.items(), target), codes)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * _ARITY)
        self._horizontal, self._vertical = (signature(self._library.address(n)) for n in codes)

    def room(self, rows: int, columns: int) -> Array:
        """Results are written in whole squares of vectors."""
        return np.empty([n + -n % self.lanes for n in (rows, columns)], I32)

    def horizontal(self, out: Array, pixels: Array, taps: Array) -> None:
        """`pixels` are dense, and at least a vector wide."""
        scratch = allocate(I32.itemsize * self.lanes * (_CHANNELS * pixels.shape[1] + self.lanes))
        addresses = map(address_of, (out, pixels, taps, scratch))
        self._horizontal(*addresses, *pixels.shape, out.strides[0] // I32.itemsize, *taps.shape)

    def vertical(self, out: Array, pixels: Array, taps: Array, top: int) -> None:
        """`pixels` are dense, whole vectors wide, and start at the row numbered `top`."""
        addresses, pitch = map(address_of, (out, pixels, taps)), out.strides[0] // I32.itemsize
        self._vertical(*addresses, top, pixels.shape[1], pitch, *taps.shape, 0)


compiled = cache(Passes)


def _horizontal(f: Function, *arguments: Expr) -> None:
    """A strip of rows is transposed into `scratch`, filtered, and transposed back."""
    out, pixels, taps, scratch = (View.of(address, I32) for address in arguments[:4])
    rows, width, pitch, count, line = arguments[4:]
    lanes, last = f.lanes, taps.offset((count - 1) * line)
    start, stop = taps[0].astype(I64), (last[0] + last[1]).astype(I64)
    square = scratch.offset(width * (_CHANNELS * lanes))

    def column(x: Index) -> list[Expr]:
        planes = scratch.offset(x * (_CHANNELS * lanes))
        return [planes.vector(c * lanes) for c in range(_CHANNELS)]

    for top in f.range(0, rows, lanes):
        # Rows that do not exist repeat the last one, and the last square overlaps its neighbour.
        strip = [pixels.offset(f.minimum(top + i, rows - 1) * width).opaque() for i in range(lanes)]
        for position in f.range(start, stop, lanes):
            left = f.minimum(position, width - lanes)
            planes = scratch.offset(left * (_CHANNELS * lanes)).opaque()
            for j, words in enumerate(f.transposed([row.vector(left) for row in strip])):
                for c, channel in enumerate(_unpacked(words)):
                    planes.store((j * _CHANNELS + c) * lanes, value=channel)
        for x in f.range(0, count, lanes):
            for n in f.range(f.minimum(count - x, lanes)):
                square.store(n * lanes, value=_filtered(f, taps.offset((x + n) * line), column))
            made = f.transposed([square.vector(j * lanes) for j in range(lanes)])
            for i, words in enumerate(made):
                out.store((top + i) * pitch + x, value=words)


def _vertical(f: Function, *arguments: Expr) -> None:
    out, pixels, taps = (View.of(address, I32) for address in arguments[:3])
    top, width, pitch, count, line, _ = arguments[3:]

    def row(x: Index, y: Index) -> list[Expr]:
        return _unpacked(pixels.vector((y - top) * width + x))

    for y in f.range(count):
        for x in f.range(0, width, f.lanes):
            out.store(y * pitch + x, value=_filtered(f, taps.offset(y * line), partial(row, x)))


def _unpacked(words: Expr) -> list[Expr]:
    return [words >> 8 * c & 255 for c in range(_CHANNELS)]


def _filtered(f: Function, taps: View, read: Callable[[Index], Sequence[Expr]]) -> Expr:
    half = f.lift(1 << FRACTION_BITS - 1, I32).spread(f.lanes)
    sums, first = [f.variable(half) for _ in range(_CHANNELS)], taps[0].astype(I64)
    for tap in f.range(taps[1].astype(I64)):
        weight = taps[tap + 2].spread(f.lanes)
        for total, channel in zip(sums, read(first + tap), strict=True):
            total.value += channel * weight
    levels = (f.minimum(f.maximum(total.value >> FRACTION_BITS, 0), 255) for total in sums)
    return reduce(or_, (level << 8 * c for c, level in enumerate(levels)))
