"""A Xeon with AMX, on any CPU, so that kernels for instructions that the host lacks are tested.

LLVM splits the wide vectors by itself. The narrow products and the matrix unit are written out
here in plain arithmetic, from Intel's descriptions. That shows a kernel's results and the memory
that it touches, but not that the real instructions are called rightly.
"""

from contextlib import contextmanager
from dataclasses import asdict, replace
from unittest import mock

from plait.backends.cpu.dsl import View, packed
from plait.backends.cpu.kernels import gemm_amx
from plait.backends.cpu.target import TARGETS, Target, host_targets
from plait.ir import F32, I32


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


def _to_bfloat(x):
    bits = x.reinterpret(I32)
    nearest_even = bits + 0x7FFF + (bits >> 16 & 1)
    return (x.f.select(x.is_nan(), bits | 1 << 22, nearest_even) >> 16).astype(packed.BFLOAT)


class _MatrixUnit:
    def __init__(self, k):
        self._k, self._registers = k, k.scratch(8, 16, 16, dtype=I32)

    def clear(self, register):
        for row in self._k.range(16):
            self._registers.store(register, row, 0, value=self._k.splat(0, I32))

    def load(self, register, matrix, streaming=False):
        self._copy(matrix, self._registers.at(register))

    def store(self, register, matrix):
        self._copy(self._registers.at(register), matrix)

    def multiply(self, total, x, weights, dtype):
        k, registers = self._k, self._registers
        element, wide = ("bfloat", F32) if dtype == packed.BFLOAT else ("i8", I32)
        for row, word in k.indices((16, 16)):
            sums = View.of(registers.at(total, row).address, wide)
            pair = k.splat(registers[x, row, word]), registers.vector(weights, word, 0)
            sums.store(0, value=_sum_of_products(element, sums.vector(0), *pair))

    def _copy(self, source, target):
        for row in self._k.range(16):
            old, new = (View.of(matrix.at(row).address, I32) for matrix in (source, target))
            new.store(0, value=old.vector(0))


@contextmanager
def _matrix_unit(k):
    yield _MatrixUnit(k)


@contextmanager
def emulated():
    """Yields the target, which means something only within."""
    host, xeon = host_targets()[0], TARGETS["avx512"]
    with (
        mock.patch.object(packed, "_apply", lambda dot, *xs: _sum_of_products(dot.element, *xs)),
        mock.patch.object(packed, "to_bfloat", _to_bfloat),
        mock.patch.object(gemm_amx, "matrix_unit", _matrix_unit),
    ):
        wide = replace(host, lanes=xeon.lanes, registers=xeon.registers, splits_vectors=False)
        yield replace(_OnTheHost(**asdict(wide)), dots=xeon.dots, has_matrix_unit=True)


@contextmanager
def host_or_emulated(is_enough):
    """The host's best target, if that has what a test needs."""
    if is_enough(best := host_targets()[0]):
        yield best
    else:
        with emulated() as target:
            yield target
