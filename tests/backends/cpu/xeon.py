"""A Xeon with AMX, or a lesser x86, on any CPU, to test instructions that the host lacks.

LLVM splits the wide vectors by itself. The narrow products and the matrix unit are written out
here in plain arithmetic, from Intel's descriptions. That shows a kernel's results and the memory
that it touches, but not that the real instructions are called rightly.
"""

from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from unittest import mock

import numpy as np

from plait.backends.cpu.dsl import Expr, View, amx, packed
from plait.backends.cpu.kernels import block_amx, gemm_amx
from plait.backends.cpu.target import TARGETS, Target, host_targets
from plait.ir import F32, I32

XEON = replace(TARGETS["avx512"], has_matrix_unit=True)


class _OnTheHost(Target):
    features = ""


def _elements(words, bits, signed):
    starts = range(32 - bits, -1, -bits)
    extended = [(words << start) >> 32 - bits for start in starts]
    return extended if signed else [element & (1 << bits) - 1 for element in extended]


def _sum_of_products(element, total, x, y):
    if element == "bfloat":
        left, right = (
            [(half << 16).reinterpret(F32) for half in _elements(v, 16, True)] for v in (x, y)
        )
    else:
        bits = int(element[1:])
        left, right = _elements(x, bits, signed=bits == 16), _elements(y, bits, signed=True)
    for a, b in zip(left, right, strict=True):
        total += a * b
    return total


def _pair_products(_, unsigned, signed):
    f, products = (
        unsigned.f,
        zip(_elements(unsigned, 8, False), _elements(signed, 8, True), strict=True),
    )
    a, b, c, d = (x * y for x, y in products)
    low, high = (f.minimum(f.maximum(pair, -(2**15)), 2**15 - 1) for pair in (a + b, c + d))
    return (low & 0xFFFF | high << 16).regrouped(np.dtype(np.int16))


def _to_bfloat(x):
    bits = x.reinterpret(I32)
    nearest_even = bits + 0x7FFF + (bits >> 16 & 1)
    return (x.f.select(x.is_nan(), bits | 1 << 22, nearest_even) >> 16).astype(packed.BFLOAT)


class _MatrixUnit:
    """What the hardware would refuse fails an assertion here."""

    def __init__(self, k, settings):
        self._k, self._registers = k, k.scratch(8, 16, 16, dtype=I32)
        widths, heights = settings[16:48].view(np.uint16).tolist(), settings[48:].tolist()
        assert settings[0] == 1 and not any([*settings[1:16], *widths[8:], *heights[8:]])
        self._shapes = {}
        for register, (rows, width) in enumerate(zip(heights, widths, strict=True)):
            if rows or width:
                assert 0 < rows <= 16 and 0 < width <= 64 and width % 4 == 0
                self._shapes[register] = rows, width // 4

    def clear(self, register):
        for row in self._k.range(self._shapes[register][0]):
            self._registers.store(register, row, 0, value=self._k.splat(0, I32))

    def load(self, register, matrix, streaming=False):
        self._copy(matrix, self._registers.at(register), *self._shapes[register])

    def store(self, register, matrix):
        self._copy(self._registers.at(register), matrix, *self._shapes[register])

    def multiply(self, total, x, weights, dtype):
        element, wide = ("bfloat", F32) if dtype == packed.BFLOAT else ("i8", I32)
        self._multiply(total, x, weights, wide, partial(_sum_of_products, element))

    def multiply_levels(self, total, x, weights):
        self._multiply(
            total, x, weights, I32, lambda sums, a, b: _sum_of_products("i8", sums, b, a)
        )

    def _multiply(self, total, x, weights, wide, add):
        k, registers, (rows, depth) = self._k, self._registers, self._shapes[x]
        assert len({total, x, weights}) == 3
        columns = self._shapes[total][1]
        assert (self._shapes[total], self._shapes[weights]) == ((rows, columns), (depth, columns))
        for row, word in k.indices((rows, depth)):
            sums = View.of(registers.at(total, row).address, wide)
            pair = k.splat(registers[x, row, word]), registers.vector(weights, word, 0)
            sums.store(0, value=add(sums.vector(0), *pair))

    def _copy(self, source, target, rows, words):
        for row in self._k.range(rows):
            old, new = (View.of(matrix.at(row).address, I32) for matrix in (source, target))
            new.store(0, value=old.vector(0, count=words), count=words)


@contextmanager
def _matrix_unit(k, shapes=amx.WHOLE_SQUARES):
    yield _MatrixUnit(k, amx.configuration(shapes))


@contextmanager
def emulated(model=XEON):
    """Yields a target like the `model`, which means something only within."""
    with (
        mock.patch.object(packed, "_apply", lambda dot, *xs: _sum_of_products(dot.element, *xs)),
        mock.patch.object(packed, "pair_products", _pair_products),
        mock.patch.object(Expr, "pinned", lambda x: x),  # No register here is so wide.
        mock.patch.object(packed, "to_bfloat", _to_bfloat),
        mock.patch.object(gemm_amx, "matrix_unit", _matrix_unit),
        mock.patch.object(block_amx, "matrix_unit", _matrix_unit),
    ):
        host = _OnTheHost(**asdict(host_targets()[0]))
        traits = "lanes", "registers", "dots", "splits_vectors", "has_matrix_unit"
        yield replace(host, **{name: getattr(model, name) for name in traits})


@contextmanager
def host_or_emulated(is_enough):
    """The host's best target, if that has what a test needs."""
    if is_enough(best := host_targets()[0]):
        yield best
    else:
        with emulated() as target:
            yield target
