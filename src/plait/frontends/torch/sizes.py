"""PyTorch's symbolic sizes as the IR's dimensions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any

import torch
from torch.utils._sympy.symbol import SymT, symbol_is_type

from plait.frontends.torch.tensors import check_plain, dtype_of
from plait.ir import Dim, TensorType, dims
from plait.support.errors import UnsupportedError

# By the names of SymPy's classes, and of those that PyTorch adds.
_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": dims.ceil_div,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": dims.maximum,
    "Min": dims.minimum,
}


def expression_of(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


class Symbols(dict[str, Dim]):
    """The dimension that each of PyTorch's symbols stands for, by its name."""

    def define(self, name: str, dim: Dim) -> None:
        """A part of a graph cannot, since the parts after it would not learn the value."""
        if name not in self:
            raise UnsupportedError("data decides one of its sizes")

    def type_of(self, example: torch.Tensor) -> TensorType:
        if id(example) not in self._types:
            check_plain(example)
            found = TensorType(dtype_of(example.dtype), tuple(map(self.size, example.shape)))
            self._types[id(example)] = found, example
        return self._types[id(example)][0]

    @cached_property
    def _types(self) -> dict[int, tuple[TensorType, torch.Tensor]]:
        """Repeated layers share their examples. Each is kept, so that no other can take its id."""
        return {}

    def size(self, size: int | torch.SymInt) -> Dim:
        expression = expression_of(size)
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        if expression.is_Symbol and expression.name in self:
            return self[expression.name]
        if expression.is_Symbol and symbol_is_type(expression, SymT.SIZE):
            raise UnsupportedError("it takes a number that varies and is not known to be a size")
        if expression.is_Symbol:
            raise UnsupportedError("data decides one of its sizes")
        kind, arguments = type(expression).__name__, expression.args
        if kind in ("Pow", "PowByNatural") and arguments[1].is_Integer and arguments[1] >= 0:
            return dims.product([self.size(arguments[0])] * int(arguments[1]))
        if kind not in _FUNCTIONS:
            raise UnsupportedError(f"the size {expression} is no formula in whole numbers")
        return reduce(_FUNCTIONS[kind], map(self.size, arguments))


class OpenSymbols(Symbols):
    """Those of a whole graph or region, whose operators may add the sizes that data decides."""

    def define(self, name: str, dim: Dim) -> None:
        self.setdefault(name, dim)
