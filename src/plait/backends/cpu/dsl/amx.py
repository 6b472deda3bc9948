"""Intel's AMX: eight registers, each a square of up to 16 × 16 words, and products between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from plait.backends.cpu.dsl.function import Function
from plait.backends.cpu.dsl.kernel import Kernel
from plait.backends.cpu.dsl.packed import BFLOAT
from plait.backends.cpu.dsl.view import View
from plait.ir import I32, Array, DType

SIDE = 16
WHOLE_SQUARES = ((SIDE, SIDE),) * 8


class MatrixUnit:
    """Registers go by their numbers. Views have two axes of words, the last of them adjacent."""

    def __init__(self, f: Function) -> None:
        self._f = f

    def clear(self, register: int) -> None:
        self.call("tilezero", f"i8 {register}")

    def load(self, register: int, matrix: View, *, streaming: bool = False) -> None:
        """What is `streaming` does not push the rest out of L1."""
        name = "tileloaddt164" if streaming else "tileloadd64"
        self.call(name, f"i8 {register}", *self._rows(matrix))

    def store(self, register: int, matrix: View) -> None:
        self.call("tilestored64", f"i8 {register}", *self._rows(matrix))

    def multiply(self, total: int, x: int, weights: int, dtype: DType) -> None:
        """As `packed.dot` does for each row of x and each column of the weights."""
        name = "tdpbf16ps" if dtype == BFLOAT else "tdpbusd"
        self.call(name, *(f"i8 {register}" for register in (total, x, weights)))

    def multiply_levels(self, total: int, x: int, weights: int) -> None:
        """The same for bytes, of which x's have a sign and the weights' have none."""
        self.call("tdpbsud", *(f"i8 {register}" for register in (total, x, weights)))

    def call(self, name: str, *arguments: str) -> None:
        emitter = self._f.emitter
        emitter.declare("void", f"llvm.x86.{name}", [each.split()[0] for each in arguments])
        emitter.do(f"call void @llvm.x86.{name}({', '.join(arguments)})")

    def _rows(self, matrix: View) -> tuple[str, str]:
        return matrix.pointer, str(self._f.lift(matrix.strides[0] * matrix.dtype.itemsize))


def configuration(shapes: Sequence[tuple[int, int]]) -> Array:
    """The bytes that give the first registers these rows and words, and leave the rest unused."""
    settings, (rows, words) = np.zeros(64, np.uint8), np.transpose(shapes)
    settings[0] = 1  # The palette. From byte 16 come the widths in bytes, and from 48 the heights.
    settings[16:].view(np.uint16)[: len(shapes)] = 4 * words
    settings[48:][: len(shapes)] = rows
    return settings


@contextmanager
def matrix_unit(
    k: Kernel, shapes: Sequence[tuple[int, int]] = WHOLE_SQUARES
) -> Iterator[MatrixUnit]:
    """Other libraries on this thread shape the registers otherwise, so each call does it anew."""
    block, unit = k.scratch(SIDE, dtype=I32), MatrixUnit(k)
    for i, word in enumerate(configuration(shapes).view(I32).tolist()):
        block[i] = word
    unit.call("ldtilecfg", block.pointer)
    yield unit
    unit.call("tilerelease")
