"""Python's operators on values, so that a lowering reads as its formula.

A value does not know its builder: a region captures outer values, and constants belong to none.
So operators build with the active builder, which is set wherever a lowering, a decomposition, a
rewrite rule or a region's callback is called. Elsewhere, use `with b.active():`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, Self, TypeVar


class Formulas(Protocol):
    def operator(self, symbol: str, *operands: Any) -> Any: ...


ACTIVE: ContextVar[Formulas] = ContextVar("active builder")

V = TypeVar("V", bound="Operators")


def _build(symbol: str, *operands: V | float) -> V:
    if (builder := ACTIVE.get(None)) is None:
        raise RuntimeError(f"`{symbol}` on a Value needs a builder: use `with b.active():`")
    result: V = builder.operator(symbol, *operands)
    return result


def _binary(symbol: str) -> Callable[[V, V | float], V]:
    return lambda self, other: _build(symbol, self, other)


def _reflected(symbol: str) -> Callable[[V, V | float], V]:
    return lambda self, other: _build(symbol, other, self)


class Operators:
    """`==` and truth are left alone: values are keys of tables, and `if bias:` tests for one.

    So `x < y` is a tensor, which belongs in `b.where` and never in an `if`.
    """

    __array_ufunc__ = None  # A NumPy scalar on the left defers to the reflected forms.

    __add__, __radd__ = _binary("+"), _reflected("+")
    __sub__, __rsub__ = _binary("-"), _reflected("-")
    __mul__, __rmul__ = _binary("*"), _reflected("*")
    __truediv__, __rtruediv__ = _binary("/"), _reflected("/")
    __and__, __rand__ = _binary("&"), _reflected("&")
    __or__, __ror__ = _binary("|"), _reflected("|")
    __lt__, __gt__ = _binary("<"), _reflected("<")
    __le__, __ge__ = _binary("<="), _reflected("<=")

    def __matmul__(self, other: Self) -> Self:
        return _build("@", self, other)

    def __neg__(self) -> Self:
        return _build("unary -", self)

    def __invert__(self) -> Self:
        return _build("~", self)
