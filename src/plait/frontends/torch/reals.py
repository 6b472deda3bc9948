"""PyTorch's symbolic floats, such as a ratio of two sizes, as float64 scalars."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

import torch

from plait import ops
from plait.frontends.torch.sizes import Symbols
from plait.ir import F64, Op, Value
from plait.ops.resize import as_real
from plait.support.errors import UnsupportedError

# The operators whose lowerings take a tensor wherever they take a number.
TAKING_REALS = {"add", "sub", "mul", "div", "full", "full_like", "scalar_tensor"}

# By the names of SymPy's classes, and of those that PyTorch adds.
_FUNCTIONS: dict[str, Op] = {
    "Add": ops.Add(),
    "Mul": ops.Mul(),
    "IntTrueDiv": ops.Div(),
    "FloatTrueDiv": ops.Div(),
    "FloatPow": ops.Pow(),
}


def real_of(b: ops.Builder, number: torch.SymFloat, symbols: Symbols) -> Value:
    def real(expression: Any) -> Value:
        kind = type(expression).__name__
        if expression.is_Number:
            return b.constant(float(expression), F64)
        if expression.is_integer:
            return as_real(b, symbols.size(expression), F64)
        if kind == "ToFloat":
            return real(expression.args[0])
        if kind == "OpaqueUnaryFn_sqrt":
            return b.sqrt(real(expression.args[0]))
        if kind not in _FUNCTIONS:
            raise UnsupportedError(f"the number {expression} is no formula in sizes")
        return reduce(partial(b.apply, _FUNCTIONS[kind]), map(real, expression.args))

    return real(number.node.expr)
