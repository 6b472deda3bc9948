"""Conditions on sizes, as dimensions that are one where they hold and zero where they do not."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from plait.frontends.torch.sizes import Symbols
from plait.ir import Dim, dims
from plait.support.errors import UnsupportedError


def _at_most(a: Dim, b: Dim) -> Dim:
    verdict = dims.at_most(a, b)
    return dims.minimum(dims.maximum(b - a + 1, 0), 1) if verdict is None else int(verdict)


# By the names of SymPy's classes for a comparison, and of Python's.
_COMPARISONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    **dict.fromkeys(["LessThan", "LtE"], _at_most),
    **dict.fromkeys(["StrictLessThan", "Lt"], lambda a, b: _at_most(a + 1, b)),
    **dict.fromkeys(["GreaterThan", "GtE"], lambda a, b: _at_most(b, a)),
    **dict.fromkeys(["StrictGreaterThan", "Gt"], lambda a, b: _at_most(b + 1, a)),
    **dict.fromkeys(["Equality", "Eq"], lambda a, b: _at_most(a, b) * _at_most(b, a)),
    **dict.fromkeys(["Unequality", "NotEq"], lambda a, b: 1 - _at_most(a, b) * _at_most(b, a)),
}
_CONNECTIVES = {"And": dims.minimum, "Or": dims.maximum}
_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    **dict.fromkeys(["min", "torch.sym_min"], dims.minimum),
    **dict.fromkeys(["max", "torch.sym_max"], dims.maximum),
}


def truth_of(condition: torch.SymBool, symbols: Symbols) -> Dim:
    def number(expression: Any) -> Dim:
        if not expression.is_Piecewise:
            return symbols.size(expression)
        *cases, (last, _) = expression.args
        result = number(last)
        for value, when in reversed(cases):
            result += truth(when) * (number(value) - result)
        return result

    def truth(expression: Any) -> Dim:
        kind = type(expression).__name__
        if kind in _COMPARISONS:
            return _COMPARISONS[kind](*map(number, expression.args))
        if kind in _CONNECTIVES:
            return reduce(_CONNECTIVES[kind], map(truth, expression.args))
        if kind == "Not":
            return 1 - truth(expression.args[0])
        if kind in ("BooleanTrue", "BooleanFalse"):
            return int(bool(expression))
        raise UnsupportedError(f"the condition {expression} is no comparison of whole numbers")

    return truth(condition.node.expr)


def truth_of_guard(guard: str, size_at: Callable[[ast.expr], Dim | None]) -> Dim:
    """A guard is Python's text, which is parsed and never run. `size_at` reads an input's size."""

    def value(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(int(number)):
                return int(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return 1 - value(operand)
            case ast.BoolOp(op, operands):
                return reduce(_CONNECTIVES[type(op).__name__], map(value, operands))
            case ast.Compare(left, [op], [right]) if type(op).__name__ in _COMPARISONS:
                return _COMPARISONS[type(op).__name__](value(left), value(right))
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))):
                return dims.product([value(left)] * power)
            case ast.BinOp(left, op, right) if type(op).__name__ in _ARITHMETIC:
                return _ARITHMETIC[type(op).__name__](value(left), value(right))
            case ast.Call(function, operands) if ast.unparse(function) in _ARITHMETIC:
                return reduce(_ARITHMETIC[ast.unparse(function)], map(value, operands))
        if (size := size_at(node)) is None:
            raise UnsupportedError(f"the program holds only if {guard}, which Plait cannot check")
        return size

    return value(ast.parse(guard, mode="eval").body)


def literally(text: str) -> str:
    """As the complaint of a check, which is a template."""
    return text.replace("{", "{{").replace("}", "}}")
