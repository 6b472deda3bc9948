"""Chains of element-wise ops as plain data, and the op that carries one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait.ir import DType, Needs, Op, TensorType
from plait.ir.printer import show_op


@dataclass(frozen=True)
class Literal:
    dtype: DType
    bits: bytes  # Not a float, which would make -0.0 equal to 0.0 and NaN unequal to itself.

    @property
    def number(self) -> float:
        number: float = np.frombuffer(self.bits, self.dtype).item()
        return number


@dataclass(frozen=True)
class Term:
    op: Op
    arguments: tuple[int | Literal, ...]


@dataclass(frozen=True)
class Formula:
    """Slots are numbered through the inputs and then the terms. The last is the result."""

    terms: tuple[Term, ...] = ()

    def __str__(self) -> str:
        def show(argument: int | Literal) -> str:
            return f"${argument}" if isinstance(argument, int) else f"{argument.number:.7g}"

        calls = (f"{show_op(t.op)}({', '.join(map(show, t.arguments))})" for t in self.terms)
        return f"[{'; '.join(calls)}]"


@dataclass(frozen=True)
class Fused(Op):
    """One loop. An `anchor` takes the first `arity` inputs, and gives the formula its first."""

    anchor: Op | None
    arity: int
    formula: Formula
    result: TensorType

    def infer(self, need: Needs, *inputs: TensorType) -> TensorType:
        return self.result
