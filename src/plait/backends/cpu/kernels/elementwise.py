"""Element-wise ops on vectors, the epilogues made of them, and the loop that does nothing else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from plait import ops
from plait.backends.cpu.dsl import Count, Expr, Function, Index, Kernel, View
from plait.backends.cpu.formula import Formula, Literal
from plait.backends.cpu.kernels import approximations
from plait.ir import Op, dims


def _divide(f: Function, a: Expr, b: Expr) -> Expr:
    if a.dtype.kind == "f":
        return a / b
    # Dividing by zero, or the lowest integer by -1, would raise a signal.
    negates = (b == -1) & (a.dtype.kind == "i")
    quotient = a / f.select((b == 0) | negates, 1, b)
    return f.select(b == 0, 0, f.select(negates, -a, quotient))


LOWERINGS: dict[type[Op], Callable[..., Expr]] = {
    ops.Add: lambda f, a, b: a + b,
    ops.Sub: lambda f, a, b: a - b,
    ops.Mul: lambda f, a, b: a * b,
    ops.Div: _divide,
    ops.Min: Function.minimum,
    ops.Max: Function.maximum,
    ops.Neg: lambda f, x: -x,
    ops.Abs: lambda f, x: abs(x),
    ops.Floor: lambda f, x: x.floor(),
    ops.Ceil: lambda f, x: x.ceil(),
    ops.Sqrt: lambda f, x: x.sqrt(),
    ops.Exp: approximations.exp,
    ops.Erf: approximations.erf,
    ops.Tanh: approximations.tanh,
    ops.Not: lambda f, x: ~x,
    ops.And: lambda f, a, b: a & b,
    ops.Or: lambda f, a, b: a | b,
    ops.Equal: lambda f, a, b: a == b,
    ops.Less: lambda f, a, b: a < b,
    ops.LessEqual: lambda f, a, b: a <= b,
    ops.IsNaN: lambda f, x: x.is_nan(),
    ops.Where: Function.select,
    ops.Cast: lambda f, x, dtype: x.astype(dtype),
}
APPROXIMATED = (ops.Exp, ops.Erf, ops.Tanh)

# An item of an element-wise loop covers about this many elements.
_BLOCK = 4096


def evaluate(f: Function, formula: Formula, inputs: Sequence[Expr]) -> Expr:
    slots = list(inputs)

    def read(argument: int | Literal) -> Expr:
        if isinstance(argument, int):
            return slots[argument]
        return f.lift(argument.number, argument.dtype).spread(f.lanes)

    for term in formula.terms:
        slots.append(LOWERINGS[type(term.op)](f, *map(read, term.arguments), **vars(term.op)))
    return slots[-1]


def instruction_count(formula: Formula) -> int:
    """Roughly, per vector."""
    return sum(16 if isinstance(term.op, APPROXIMATED) else 1 for term in formula.terms)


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
    for *index, row_block, column_block in k.work(*outer, *blocks, cycles=cycles):
        finish = Epilogue(formula, out, operands).at(*index)
        for row in k.range(*k.block(row_block, rows, height)):
            for column, count in k.vectors(*k.block(column_block, _BLOCK, width)):
                finish(row, column, value=None, count=count)
