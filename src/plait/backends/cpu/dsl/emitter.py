"""Collects one function's LLVM IR, and keeps track of which scopes are open."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from plait.ir import DType


class TraceError(Exception):
    """A kernel used the DSL in a way that would have generated wrong code."""


@dataclass(eq=False)
class LexicalScope:
    is_open: bool = True


@dataclass(frozen=True)
class Code:
    """A function's text without its name, so that equal functions compare equal."""

    text: str
    declarations: frozenset[str]


class Emitter:
    def __init__(self) -> None:
        self.scopes = [LexicalScope()]
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: set[str] = set()
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def define(self, instruction: str, in_entry: bool = False) -> str:
        name = self.fresh()
        (self._entry if in_entry else self._body).append(f"{name} = {instruction}")
        return name

    def declare(self, result: str, name: str, parameters: Iterable[str]) -> None:
        self._declarations.add(f"declare {result} @{name}({', '.join(parameters)})")

    def start_block(self, label: str) -> None:
        self.do(f"{label[1:]}:")

    def open_scope(self) -> LexicalScope:
        self.scopes.append(LexicalScope())
        return self.scopes[-1]

    def close_scope(self, scope: LexicalScope) -> None:
        if self.scopes.pop() is not scope:
            raise TraceError("a generated loop was left by `break` or `return`")
        scope.is_open = False

    def finish(self, parameters: Sequence[str]) -> Code:
        self.close_scope(self.scopes[0])
        lines = "\n".join([*self._entry, *self._body, "ret i64 0"])
        # Without the attribute LLVM may split 512-bit vectors in two.
        header = f'({", ".join(parameters)}) nounwind "min-legal-vector-width"="512"'
        return Code(f"{header} {{\n{lines}\n}}", frozenset(self._declarations))


def module_text(functions: dict[str, Code]) -> str:
    declarations = {line for code in functions.values() for line in code.declarations}
    definitions = (f"define i64 @{name}{code.text}" for name, code in functions.items())
    return "\n".join([*sorted(declarations), *definitions])


@cache
def type_text(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = {4: "float", 8: "double"}[dtype.itemsize]
    else:
        element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: DType, lanes: int = 1) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_text(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def number_text(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", np.asarray(number, dtype).item()).hex()
    if number != int(number):
        raise TraceError(f"{number} does not fit {dtype}")
    return str(int(number))
