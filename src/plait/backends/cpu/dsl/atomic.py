"""A word that several threads share. Reads acquire and writes release."""

from __future__ import annotations

from plait.backends.cpu.dsl.expr import Expr, Index
from plait.backends.cpu.dsl.view import View
from plait.ir import BOOL, I64


class Atomic:
    def __init__(self, words: View, index: Index) -> None:
        self._f = words.f
        self._pointer = self._emit(f"inttoptr {words.at(index).address} to ptr")

    def read(self) -> Expr:
        return self._emit(f"load atomic i64, ptr {self._pointer.name} acquire, align 8")

    def write(self, value: Index) -> None:
        word = self._f.lift(value)
        self._f.emitter.do(f"store atomic {word}, ptr {self._pointer.name} release, align 8")

    def add(self, amount: Index) -> Expr:
        """Add, and give the value before."""
        return self._emit(f"atomicrmw add ptr {self._pointer.name}, {self._f.lift(amount)} acq_rel")

    def replace(self, expected: Index, new: Index) -> Expr:
        """Write `new` if the word is `expected`, and say whether it was."""
        operands = f"ptr {self._pointer.name}, {self._f.lift(expected)}, {self._f.lift(new)}"
        pair = self._emit(f"cmpxchg {operands} acq_rel acquire")
        return pair.derive(f"extractvalue {{i64, i1}} {pair.name}, 1", BOOL)

    def _emit(self, instruction: str) -> Expr:
        return Expr(self._f, self._f.emitter.define(instruction), I64)
