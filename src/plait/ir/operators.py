"""Python's operators on values, so that a lowering reads as its formula.

A value does not know its builder: a region captures outer values, and constants belong to none.
So operators build with the active builder, which is set wherever a lowering, a decomposition, a
rewrite rule or a region's callback is called. Any other builder must be named, as in `b.add(x, y)`.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol, Self


class Formulas(Protocol):
    def operator(self, symbol: str, *operands: Any) -> Any: ...


ACTIVE: ContextVar[Formulas] = ContextVar("active builder")


class Operators:
    """`==` and truth are left alone: values are keys of tables, and `if bias:` tests for one.

    So `x < y` is a tensor, which belongs in `b.where` and never in an `if`.
    """

    __array_ufunc__ = None  # A NumPy scalar on the left defers to the reflected forms.

    def _build(self, symbol: str, *operands: Self | float) -> Self:
        if (builder := ACTIVE.get(None)) is None:
            raise RuntimeError(f"`{symbol}` on a Value needs a builder: use `with b.active():`")
        result: Self = builder.operator(symbol, *operands)
        return result

    def __add__(self, other: Self | float) -> Self:
        return self._build("+", self, other)

    def __radd__(self, other: Self | float) -> Self:
        return self._build("+", other, self)

    def __sub__(self, other: Self | float) -> Self:
        return self._build("-", self, other)

    def __rsub__(self, other: Self | float) -> Self:
        return self._build("-", other, self)

    def __mul__(self, other: Self | float) -> Self:
        return self._build("*", self, other)

    def __rmul__(self, other: Self | float) -> Self:
        return self._build("*", other, self)

    def __truediv__(self, other: Self | float) -> Self:
        return self._build("/", self, other)

    def __rtruediv__(self, other: Self | float) -> Self:
        return self._build("/", other, self)

    def __and__(self, other: Self | float) -> Self:
        return self._build("&", self, other)

    def __rand__(self, other: Self | float) -> Self:
        return self._build("&", other, self)

    def __or__(self, other: Self | float) -> Self:
        return self._build("|", self, other)

    def __ror__(self, other: Self | float) -> Self:
        return self._build("|", other, self)

    def __matmul__(self, other: Self) -> Self:
        return self._build("@", self, other)

    def __lt__(self, other: Self | float) -> Self:
        return self._build("<", self, other)

    def __le__(self, other: Self | float) -> Self:
        return self._build("<=", self, other)

    def __gt__(self, other: Self | float) -> Self:
        return self._build("<", other, self)

    def __ge__(self, other: Self | float) -> Self:
        return self._build("<=", other, self)

    def __neg__(self) -> Self:
        return self._build("unary -", self)

    def __invert__(self) -> Self:
        return self._build("~", self)
