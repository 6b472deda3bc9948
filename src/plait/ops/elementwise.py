"""Ops on single elements, with NumPy's broadcasting."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from plait.ir import BOOL, I32, I64, Array, Dim, DType, Needs, TensorType, dims
from plait.ops.primitive import Primitive


class Elementwise(Primitive):
    function: ClassVar[Callable[..., Any]]
    kinds: ClassVar[str] = "iuf"
    commutative: ClassVar[bool] = False
    # The same function on symbolic dimensions. It gives None where they leave the answer open.
    on_dims: ClassVar[Callable[..., Dim | None] | None] = None

    def infer(self, need: Needs, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype_of(need, *inputs), need.broadcast(*(x.shape for x in inputs)))

    def dtype_of(self, need: Needs, *inputs: TensorType) -> DType:
        need.kind(self.kinds, *inputs)
        return inputs[0].dtype

    def evaluate(self, *inputs: Array) -> Any:
        return type(self).function(*inputs)

    def track(self, *inputs: Array) -> Array | None:
        on_dims = type(self).on_dims
        if on_dims is None:
            return None
        result = np.asarray(np.frompyfunc(on_dims, len(inputs), 1)(*inputs), dtype=object)
        return None if any(item is None for item in result.flat) else result


class Add(Elementwise):
    function, on_dims, commutative = np.add, operator.add, True


class Sub(Elementwise):
    function, on_dims = np.subtract, operator.sub


class Mul(Elementwise):
    function, on_dims, commutative = np.multiply, operator.mul, True


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_dims(a: Dim, b: Dim) -> Dim | None:
    return a // b if b != 0 and dims.at_most(0, a) and dims.at_most(0, b) else None


class Div(Elementwise):
    """Integers round towards zero, and give zero when divided by zero."""

    function, on_dims = _divide, _divide_dims


class Pow(Elementwise):
    function, kinds = np.power, "f"


class Min(Elementwise):
    """NaN if either input is."""

    function, on_dims, commutative = np.minimum, dims.minimum, True


class Max(Elementwise):
    """NaN if either input is."""

    function, on_dims, commutative = np.maximum, dims.maximum, True


class Neg(Elementwise):
    function, on_dims, kinds = np.negative, operator.neg, "if"


class Abs(Elementwise):
    function = np.abs


class Floor(Elementwise):
    function, kinds = np.floor, "f"


class Ceil(Elementwise):
    function, kinds = np.ceil, "f"


class Sqrt(Elementwise):
    function, kinds = np.sqrt, "f"


class Exp(Elementwise):
    function, kinds = np.exp, "f"


class Log(Elementwise):
    function, kinds = np.log, "f"


class Sin(Elementwise):
    function, kinds = np.sin, "f"


class Cos(Elementwise):
    function, kinds = np.cos, "f"


class Tanh(Elementwise):
    function, kinds = np.tanh, "f"


class Erf(Elementwise):
    function, kinds = np.vectorize(math.erf, otypes=[np.float64]), "f"


class Not(Elementwise):
    function, kinds = np.logical_not, "b"


class And(Elementwise):
    function, kinds, commutative = np.logical_and, "b", True


class Or(Elementwise):
    function, kinds, commutative = np.logical_or, "b", True


class Predicate(Elementwise):
    def dtype_of(self, need: Needs, *inputs: TensorType) -> DType:
        need.kind(self.kinds, *inputs)
        return BOOL


def _less_dims(a: Dim, b: Dim) -> bool | None:
    return dims.at_most(a + 1, b)


class Equal(Predicate):
    function, on_dims, kinds, commutative = np.equal, dims.equal, "biuf", True


class Less(Predicate):
    function, on_dims = np.less, _less_dims


class LessEqual(Predicate):
    function, on_dims = np.less_equal, dims.at_most


class IsNaN(Predicate):
    function, kinds = np.isnan, "f"


def _choose(condition: bool, a: Dim, b: Dim) -> Dim:
    return a if condition else b


class Where(Elementwise):
    function, on_dims = np.where, _choose

    def dtype_of(self, need: Needs, *inputs: TensorType) -> DType:
        need.kind("b", inputs[0])
        need.kind("biuf", *inputs[1:])
        return inputs[1].dtype


@dataclass(frozen=True)
class Cast(Elementwise):
    """A float that the integer type cannot hold gives an unspecified number."""

    dtype: DType

    def dtype_of(self, need: Needs, *inputs: TensorType) -> DType:
        return self.dtype

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].astype(self.dtype)

    def track(self, *inputs: Array) -> Array | None:
        return inputs[0] if self.dtype in (I32, I64) else None
