"""A function being traced: its control flow, its variables and its arithmetic.

Built-in `range` unrolls while the code is generated, and `f.range` emits a loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from plait.backends.cpu.dsl.emitter import Code, Emitter, TraceError, type_text
from plait.backends.cpu.dsl.expr import Expr, Index, Operand
from plait.backends.cpu.target import Target
from plait.ir import BOOL, I32, I64, DType, Poly


class Variable:
    """A stack slot in the entry block, which LLVM promotes: nobody writes phi nodes."""

    def __init__(self, initial: Expr) -> None:
        self._like = initial
        self._slot = initial.f.emitter.define(f"alloca {initial.type}", in_entry=True)
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._like.derive(f"load {self._like.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Operand) -> None:
        f, like = self._like.f, self._like
        f.emitter.do(f"store {f.lift(new, like.dtype).spread(like.lanes)}, ptr {self._slot}")


class Function:
    """Takes 64-bit words and returns one, which is zero unless `leave` says otherwise."""

    def __init__(self, target: Target, parameters: int) -> None:
        self.target = target
        self.lanes = target.lanes
        self.emitter = Emitter()
        self.parameters = [Expr(self, self.emitter.fresh(), I64) for _ in range(parameters)]

    def finish(self) -> Code:
        return self.emitter.finish([str(parameter) for parameter in self.parameters])

    def dim(self, dim: Poly) -> Expr:
        raise TraceError(f"only a kernel can read the dimension {dim}")

    def lift(self, operand: Operand, dtype: DType = I64) -> Expr:
        if isinstance(operand, Poly):
            operand = self.dim(operand)
        if not isinstance(operand, Expr):
            return Expr.constant(self, operand, dtype)
        if operand.dtype != dtype:
            raise TraceError(f"expected {dtype}, found {operand.dtype}")
        return operand

    def unify(self, *operands: Operand) -> list[Expr]:
        """The operands in one type and width."""
        exprs = [operand for operand in operands if isinstance(operand, Expr)]
        dtype = exprs[0].dtype if exprs else I64
        lanes = max((expr.lanes for expr in exprs), default=1)
        return [self.lift(operand, dtype).spread(lanes) for operand in operands]

    def variable(self, initial: Operand) -> Variable:
        return Variable(*self.unify(initial))

    def select(self, condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
        a, b = self.unify(if_true, if_false)
        if condition.lanes > 1:
            a, b = a.spread(condition.lanes), b.spread(condition.lanes)
        return a.derive(f"select {self.lift(condition, BOOL)}, {a}, {b}")

    def fma(self, a: Operand, b: Operand, c: Operand) -> Expr:
        """a * b + c, rounded once where the CPU can."""
        first, *others = self.unify(a, b, c)
        return first.intrinsic("fmuladd", *others)

    def minimum(self, a: Operand, b: Operand) -> Expr:
        """NaN if either is."""
        return self._extreme(a, b, Expr.__lt__)

    def maximum(self, a: Operand, b: Operand) -> Expr:
        """NaN if either is."""
        return self._extreme(a, b, Expr.__gt__)

    def _extreme(self, a: Operand, b: Operand, beats: Callable[[Expr, Expr], Expr]) -> Expr:
        x, y = sorted(self.unify(a, b), key=lambda expr: expr.number is None)
        # A failed comparison picks y, so only x needs a test for NaN, and a constant needs none.
        wins = beats(x, y)
        if x.dtype.kind == "f" and (x.number is None or math.isnan(x.number)):
            wins |= x.is_nan()
        return self.select(wins, x, y)

    def lane_numbers(self, dtype: DType = I32) -> Expr:
        numbers = ", ".join(f"{type_text(dtype)} {lane}" for lane in range(self.lanes))
        return Expr(self, f"<{numbers}>", dtype, self.lanes)

    def first_lanes(self, count: Index) -> Expr:
        """A mask of the first `count` lanes. It may be negative, or more than there are."""
        # Clamped first, since a count past 32 bits would wrap.
        clamped = self.minimum(self.maximum(self.lift(count), 0), self.lanes)
        return self.lane_numbers() < clamped.astype(I32)

    def across(self, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combine a vector's lanes into a scalar, by halves."""
        while vector.lanes > 2:
            half = vector.lanes // 2
            low, high = (vector.shuffle(vector, range(i, i + half)) for i in (0, half))
            vector = combine(low, high)
        return combine(vector.lane(0), vector.lane(1))

    def transposed(self, rows: Sequence[Expr]) -> Sequence[Expr]:
        """The columns of a square of vectors. Zipping its halves log2(n) times transposes it."""
        n, half = len(rows), len(rows) // 2
        zips = [[start + i // 2 + i % 2 * n for i in range(n)] for start in (0, half)]
        for _ in range(n.bit_length() - 1):
            rows = [rows[i].shuffle(rows[i + half], picks) for i in range(half) for picks in zips]
        return rows

    @contextmanager
    def when(self, condition: Expr, *, rarely: bool = False) -> Iterator[None]:
        """What `rarely` runs takes no registers from the loops around it."""
        e = self.emitter
        then, after = e.fresh(), e.fresh()
        odds = ', !prof !{!"branch_weights", i32 1, i32 1000000}' if rarely else ""
        e.do(f"br {self.lift(condition, BOOL)}, label {then}, label {after}{odds}")
        e.start_block(then)
        scope = e.open_scope()
        yield
        e.close_scope(scope)
        e.do(f"br label {after}")
        e.start_block(after)

    def branch(self, condition: Expr | bool) -> Iterator[bool]:
        """Trace a `for` body once for each way that `condition` can turn out."""
        if isinstance(condition, bool):
            yield condition
            return
        e = self.emitter
        arms, after = {True: e.fresh(), False: e.fresh()}, e.fresh()
        e.do(f"br {self.lift(condition, BOOL)}, label {arms[True]}, label {arms[False]}")
        for taken, label in arms.items():
            e.start_block(label)
            scope = e.open_scope()
            yield taken
            e.close_scope(scope)
            e.do(f"br label {after}")
        e.start_block(after)

    def as_long_as(self, condition: Callable[[], Expr]) -> Iterator[None]:
        e = self.emitter
        test, body, after = e.fresh(), e.fresh(), e.fresh()
        e.do(f"br label {test}")
        e.start_block(test)
        scope = e.open_scope()
        e.do(f"br {self.lift(condition(), BOOL)}, label {body}, label {after}")
        e.start_block(body)
        yield
        e.close_scope(scope)
        e.do(f"br label {test}")
        e.start_block(after)

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Index]:
        """A loop. One that is known to run at most once is traced in line."""
        first, end = (0, start) if stop is None else (start, stop)
        match first, end, step:
            case int(a), int(b), int(c) if b - a <= c:
                scope = self.emitter.open_scope()
                yield from range(a, b, c)
                self.emitter.close_scope(scope)
                return
        counter = self.variable(first)
        for _ in self.as_long_as(lambda: counter.value < end):
            index = counter.value
            yield index
            counter.value = index + step

    def leave(self, result: Index = 0) -> None:
        self.emitter.do(f"ret {self.lift(result)}")
        self.emitter.start_block(self.emitter.fresh())

    def call(self, address: Expr, *arguments: Index) -> Expr:
        """Call native code that takes and returns words."""
        pointer = self.emitter.define(f"inttoptr {address} to ptr")
        listed = ", ".join(str(self.lift(argument)) for argument in arguments)
        return address.derive(f"call i64 {pointer}({listed})")

    def ticks(self) -> Expr:
        """The CPU's counter of time, which runs at a steady rate."""
        self.emitter.declare("i64", "llvm.readcyclecounter", [])
        return Expr(self, self.emitter.define("call i64 @llvm.readcyclecounter()"), I64)

    def spin_hint(self) -> None:
        name, arguments = self.target.spin_hint
        self.emitter.declare("void", name, ["i32"] * len(arguments))
        self.emitter.do(f"call void @{name}({', '.join(f'i32 {n}' for n in arguments)})")
