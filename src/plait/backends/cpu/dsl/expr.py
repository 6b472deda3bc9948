"""Scalars and vectors in generated code. Python's operators on them emit instructions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from plait.backends.cpu.dsl.emitter import TraceError, number_text, type_suffix, type_text
from plait.ir import BOOL, I32, I64, DType, Poly

if TYPE_CHECKING:
    from plait.backends.cpu.dsl.function import Function

Operand: TypeAlias = "Expr | Poly | float"
Index: TypeAlias = "Expr | Poly | int"


class Expr:
    """A value of `lanes` elements. Scalars and numbers are spread to meet vectors."""

    def __init__(
        self, f: Function, name: str, dtype: DType, lanes: int = 1, number: float | None = None
    ) -> None:
        self.f = f
        self.dtype = dtype
        self.lanes = lanes
        self.number = number  # What every lane holds, if that is known.
        self.scope = f.emitter.scopes[-1 if number is None else 0]
        self.type = type_text(dtype, lanes)
        self._name = name

    @classmethod
    def constant(cls, f: Function, number: float, dtype: DType, lanes: int = 1) -> Expr:
        text = number_text(number, dtype)
        name = text if lanes == 1 else f"splat ({type_text(dtype)} {text})"
        return cls(f, name, dtype, lanes, number)

    @property
    def name(self) -> str:
        if not self.scope.is_open:
            raise TraceError(
                "a value was used after its loop or branch had ended; "
                "keep it in a `variable` or a `tile`"
            )
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TraceError("a value is not known while the code is generated; use `when` or `select`")

    def derive(self, instruction: str, dtype: DType | None = None) -> Expr:
        name = self.f.emitter.define(instruction)
        return Expr(self.f, name, self.dtype if dtype is None else dtype, self.lanes)

    def pinned(self) -> Expr:
        """The same vector, computed before any that is pinned later.

        LLVM would otherwise reorder a long unrolled sum until its terms overflow the registers.
        """
        registers = self.f.target.register_class
        return self.derive(f'call {self.type} asm sideeffect "", "={registers},0"({self})')

    def intrinsic(self, name: str, *others: Expr) -> Expr:
        """Call an LLVM intrinsic whose operands and result all have this type."""
        return self.call(f"llvm.{name}.{type_suffix(self.dtype, self.lanes)}", *others)

    def call(self, name: str, *others: Expr) -> Expr:
        """Call a function that the process supplies, whose operands and result have this type."""
        self.f.emitter.declare(self.type, name, [self.type] * (1 + len(others)))
        return self.derive(f"call {self.type} @{name}({', '.join(map(str, (self, *others)))})")

    def spread(self, lanes: int) -> Expr:
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TraceError(f"vectors of {self.lanes} and {lanes} lanes were mixed")
        if self.number is not None:
            return Expr.constant(self.f, self.number, self.dtype, lanes)
        vector, define = type_text(self.dtype, lanes), self.f.emitter.define
        first = define(f"insertelement {vector} poison, {self}, i32 0")
        mask = f"{type_text(I32, lanes)} zeroinitializer"
        name = define(f"shufflevector {vector} {first}, {vector} poison, {mask}")
        return Expr(self.f, name, self.dtype, lanes)

    def shuffle(self, other: Expr, picks: Sequence[int]) -> Expr:
        """The lanes `picks` of this vector followed by `other`."""
        mask = f"{type_text(I32, len(picks))} <{', '.join(f'i32 {pick}' for pick in picks)}>"
        name = self.f.emitter.define(f"shufflevector {self}, {other}, {mask}")
        return Expr(self.f, name, self.dtype, len(picks))

    def lane(self, index: Index) -> Expr:
        name = self.f.emitter.define(f"extractelement {self}, {self.f.lift(index)}")
        return Expr(self.f, name, self.dtype)

    def with_lane(self, index: Index, value: Expr) -> Expr:
        return self.derive(f"insertelement {self}, {value}, {self.f.lift(index)}")

    def astype(self, dtype: DType) -> Expr:
        """Convert as NumPy does, except that floats saturate where it leaves the result open."""
        source, target = self.dtype, type_text(dtype, self.lanes)
        if dtype == source:
            return self
        if dtype.kind == "b":
            return self != 0
        if source.kind == "f" and np.can_cast(dtype, I32):
            return self._saturated(dtype)
        if source.kind == "f" and dtype.kind != "f":
            suffixes = f"{type_suffix(dtype, self.lanes)}.{type_suffix(source, self.lanes)}"
            name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{suffixes}"
            self.f.emitter.declare(target, name, [self.type])
            return self.derive(f"call {target} @{name}({self})", dtype)
        if source.kind == "f":
            opcode = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
        elif dtype.kind == "f":
            opcode = self._by_kind("", "sitofp", "uitofp")
        elif dtype.itemsize > source.itemsize or source.kind == "b":
            opcode = self._by_kind("", "sext", "zext")
        else:
            opcode = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        return self.derive(f"{opcode} {self} to {target}", dtype)

    def _saturated(self, dtype: DType) -> Expr:
        """Through int32. LLVM's own conversion would saturate one lane at a time."""
        f, limits = self.f, np.iinfo(dtype)
        inside = f.maximum(f.select(self.is_nan(), 0, self), limits.min)
        whole = inside.derive(f"fptosi {inside} to {type_text(I32, self.lanes)}", I32)
        return f.select(self >= limits.max, f.lift(limits.max, I32), whole).astype(dtype)

    def reinterpret(self, dtype: DType) -> Expr:
        return self.derive(f"bitcast {self} to {type_text(dtype, self.lanes)}", dtype)

    def regrouped(self, dtype: DType) -> Expr:
        """The same bits, as more or fewer lanes of another type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        name = self.f.emitter.define(f"bitcast {self} to {type_text(dtype, lanes)}")
        return Expr(self.f, name, dtype, lanes)

    def _by_kind(self, floating: str, signed: str, unsigned: str) -> str:
        return {"f": floating, "i": signed}.get(self.dtype.kind, unsigned)

    def _binary(self, opcode: str, other: Operand, dtype: DType | None = None) -> Expr:
        a, b = self.f.unify(self, other)
        return a.derive(f"{opcode} {a}, {b.name}", dtype)

    def _is_neutral(self, other: Operand, number: int) -> bool:
        return self.dtype == I64 and isinstance(other, int) and other == number

    def __add__(self, other: Operand) -> Expr:
        opcode = self._by_kind("fadd", "add", "add")
        return self if self._is_neutral(other, 0) else self._binary(opcode, other)

    def __sub__(self, other: Operand) -> Expr:
        opcode = self._by_kind("fsub", "sub", "sub")
        return self if self._is_neutral(other, 0) else self._binary(opcode, other)

    def __mul__(self, other: Operand) -> Expr:
        opcode = self._by_kind("fmul", "mul", "mul")
        return self if self._is_neutral(other, 1) else self._binary(opcode, other)

    def __truediv__(self, other: Operand) -> Expr:
        """Integers round towards zero. Their divisor must not be zero, nor overflow the result."""
        return self._binary(self._by_kind("fdiv", "sdiv", "udiv"), other)

    def __floordiv__(self, other: Index) -> Expr:
        """For indices, which are never negative."""
        return self if self._is_neutral(other, 1) else self._binary("udiv", other)

    def __mod__(self, other: Index) -> Expr:
        return self._binary("urem", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Expr:
        return self.f.lift(other, self.dtype) - self

    def __rtruediv__(self, other: Operand) -> Expr:
        return self.f.lift(other, self.dtype) / self

    def __rfloordiv__(self, other: Index) -> Expr:
        return self.f.lift(other) // self

    def __rmod__(self, other: Index) -> Expr:
        return self.f.lift(other) % self

    def __neg__(self) -> Expr:
        return self.derive(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Expr:
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return self.f.select(self < 0, -self, self)

    def __and__(self, other: Operand) -> Expr:
        return self._binary("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self._binary("xor", other)

    def __invert__(self) -> Expr:
        return self._binary("xor", -1)

    def __lshift__(self, other: Operand) -> Expr:
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> Expr:
        return self._binary(self._by_kind("", "ashr", "lshr"), other)

    def _compare(self, relation: str, other: Operand) -> Expr:
        opcode = self._by_kind("fcmp o", "icmp s", "icmp u") + relation
        return self._binary(opcode, other, BOOL)

    def __lt__(self, other: Operand) -> Expr:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Expr:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Expr:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Expr:
        return self._compare("ge", other)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return self._binary(self._by_kind("fcmp oeq", "icmp eq", "icmp eq"), other, BOOL)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return self._binary(self._by_kind("fcmp une", "icmp ne", "icmp ne"), other, BOOL)

    def is_nan(self) -> Expr:
        return self != self

    def sqrt(self) -> Expr:
        return self.intrinsic("sqrt")

    def floor(self) -> Expr:
        return self.intrinsic("floor")

    def ceil(self) -> Expr:
        return self.intrinsic("ceil")

    def round(self) -> Expr:
        """With ties to even."""
        return self.intrinsic("rint")
