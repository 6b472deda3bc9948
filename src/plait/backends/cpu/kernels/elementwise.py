"""Element-wise ops on vectors, the epilogues made of them, and the loop that does nothing else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from plait import ops
from plait.backends.cpu.dsl import Count, Expr, Function, Index, Kernel, View, packed
from plait.backends.cpu.formula import Formula, Literal
from plait.backends.cpu.kernels import approximations, arithmetic, conversion
from plait.backends.cpu.low_precision.ops import ToBfloat
from plait.ir import F32, Op, dims
from plait.ops.conversion import BitCast, Widen
from plait.ops.elementwise import Expm1, Log1p, Mod, Round, Shift, Trigonometric, Xor
from plait.ops.integer import FixedMul
from plait.ops.quantise import Quantise


def _transcendental(approximation: Callable[[Function, Expr], Expr]) -> Callable[..., Expr]:
    """The approximation for float32, and its namesake in the C library for float64."""

    def lower(f: Function, x: Expr) -> Expr:
        if x.dtype == F32:
            return approximation(f, x)
        return approximations.from_library(f, approximation.__name__, x)

    return lower


_TRANSCENDENTAL = {
    ops.Exp: approximations.exp,
    Expm1: approximations.expm1,
    ops.Log: approximations.log,
    Log1p: approximations.log1p,
    ops.Sin: approximations.sin,
    ops.Cos: approximations.cos,
    ops.Erf: approximations.erf,
    ops.Tanh: approximations.tanh,
}
LOWERINGS: dict[type[Op], Callable[..., Expr]] = {
    ops.Add: lambda f, a, b: a + b,
    ops.Sub: lambda f, a, b: a - b,
    ops.Mul: lambda f, a, b: a * b,
    ops.Div: arithmetic.divide,
    Mod: arithmetic.remainder,
    ops.Pow: arithmetic.power,
    ops.Min: Function.minimum,
    ops.Max: Function.maximum,
    ops.Neg: lambda f, x: -x,
    ops.Abs: lambda f, x: abs(x),
    ops.Floor: lambda f, x: x.floor(),
    ops.Ceil: lambda f, x: x.ceil(),
    ops.Sqrt: lambda f, x: x.sqrt(),
    Round: lambda f, x: x.round(),
    **{kind: _transcendental(function) for kind, function in _TRANSCENDENTAL.items()},
    ops.Sigmoid: approximations.sigmoid,
    Trigonometric: lambda f, x, which: approximations.from_library(f, which, x),
    ops.Not: lambda f, x: ~x,
    ops.And: lambda f, a, b: a & b,
    ops.Or: lambda f, a, b: a | b,
    Xor: lambda f, a, b: a ^ b,
    Shift: arithmetic.shift,
    ops.Equal: lambda f, a, b: a == b,
    ops.Less: lambda f, a, b: a < b,
    ops.LessEqual: lambda f, a, b: a <= b,
    ops.IsNaN: lambda f, x: x.is_nan(),
    ops.Where: Function.select,
    ops.Cast: conversion.cast,
    BitCast: conversion.bit_cast,
    Widen: conversion.widen,
    Quantise: conversion.quantise,
    FixedMul: lambda f, a, b: packed.fixed_mul(a, b),
    ToBfloat: lambda f, x: packed.to_bfloat(x),
}
_INSTRUCTIONS: dict[type[Op], int] = {
    **dict.fromkeys(_TRANSCENDENTAL, 16),
    ops.Sigmoid: 14,
    Quantise: 5,
    FixedMul: 9,
    ops.Pow: 64,
    Mod: 64,
    Trigonometric: 256,
}

# An item of an element-wise loop covers about this many elements.
_BLOCK = 4096


def evaluate(f: Function, formula: Formula, inputs: Sequence[Expr]) -> Expr:
    slots = list(inputs)

    def read(argument: int | Literal) -> Expr:
        if isinstance(argument, int):
            return slots[argument]
        held = replace(argument, dtype=conversion.held_as(argument.dtype))
        return f.lift(held.number, held.dtype).spread(f.lanes)

    for term in formula.terms:
        slots.append(LOWERINGS[type(term.op)](f, *map(read, term.arguments), **vars(term.op)))
    return slots[-1]


def instruction_count(formula: Formula) -> int:
    """Roughly, per vector."""
    return sum(_INSTRUCTIONS.get(type(term.op), 1) for term in formula.terms)


@dataclass(frozen=True)
class Epilogue:
    """What becomes of a kernel's results: a formula with further operands, and then a store."""

    formula: Formula
    out: View
    operands: Sequence[View]

    def at(self, *index: Index) -> Epilogue:
        return Epilogue(self.formula, self.out.at(*index), [x.at(*index) for x in self.operands])

    def starting(self, *index: Index) -> Epilogue:
        moved = [x.starting(*index) for x in self.operands]
        return Epilogue(self.formula, self.out.starting(*index), moved)

    def opaque(self) -> Epilogue:
        return Epilogue(self.formula, self.out.opaque(), [x.opaque() for x in self.operands])

    def __call__(self, *index: Index, value: Expr | None, count: Count = None) -> None:
        inputs = [x.vector(*index, count=count) for x in self.operands]
        result = evaluate(self.out.f, self.formula, inputs if value is None else [value, *inputs])
        self.out.store(*index, value=result, count=count)


def elementwise(k: Kernel, out: View, *operands: View, formula: Formula) -> None:
    """All views have one shape, of at least two axes. With an empty formula, this is a copy."""
    *outer, height, width = out.shape
    columns = dims.maximum(dims.minimum(width, _BLOCK), 1)
    rows = dims.minimum(_BLOCK // columns, dims.maximum(height, 1))
    blocks = dims.ceil_div(height, rows), dims.ceil_div(width, _BLOCK)
    cycles = (
        rows * dims.ceil_div(columns, k.lanes) * (4 + len(operands) + instruction_count(formula))
    )
    flops = len(formula.terms), *out.shape
    grid = k.work(*outer, *blocks, cycles=cycles, flops=flops, touches=(out, *operands))
    for *index, row_block, column_block in grid:
        finish = Epilogue(formula, out, operands).at(*index)
        for row in k.range(*k.block(row_block, rows, height)):
            for column, count in k.vectors(*k.block(column_block, _BLOCK, width)):
                finish(row, column, value=None, count=count)
