"""Ops on single elements, with NumPy's broadcasting."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from plait.ir import BOOL, F32, I32, I64, Array, Dim, DType, Needs, TensorType, dims, elements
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


def _remainder_dims(a: Dim, b: Dim) -> Dim | None:
    return a % b if dims.at_most(0, a) and dims.at_most(1, b) else None


@dataclass(frozen=True)
class Mod(Elementwise):
    """The exact remainder, with the sign of the divisor if `floored`, and else of the dividend.

    Integers give zero when divided by zero.
    """

    floored: bool
    on_dims = _remainder_dims

    def evaluate(self, *inputs: Array) -> Any:
        return np.mod(*inputs) if self.floored else np.fmod(*inputs)


def _power(x: Array, n: Array) -> Any:
    if x.dtype.kind == "f":
        # For a lone exponent of 0.5 NumPy takes a square root, which differs at -0 and -inf.
        return np.power(np.where((n == 0.5) & ((x == 0) | np.isinf(x)), abs(x), x), n)
    return np.where((n < 0) & (abs(x) != 1), 0, np.power(x, np.where(n < 0, n & 1, n)))


class Pow(Elementwise):
    """As in C for floats. Integers wrap around, and their negative powers round as `Div` does."""

    function = _power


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


class Round(Elementwise):
    """To the nearest integer, with ties to even."""

    function, kinds = np.rint, "f"


class Sqrt(Elementwise):
    function, kinds = np.sqrt, "f"


class Exp(Elementwise):
    function, kinds = np.exp, "f"


class Log(Elementwise):
    function, kinds = np.log, "f"


class Expm1(Elementwise):
    function, kinds = np.expm1, "f"


class Log1p(Elementwise):
    function, kinds = np.log1p, "f"


class Sin(Elementwise):
    function, kinds = np.sin, "f"


class Cos(Elementwise):
    function, kinds = np.cos, "f"


class Tanh(Elementwise):
    function, kinds = np.tanh, "f"


class Erf(Elementwise):
    function, kinds = np.vectorize(math.erf, otypes=[np.float64]), "f"


@dataclass(frozen=True)
class Trigonometric(Elementwise):
    """One of the circular and hyperbolic functions that networks seldom use, by its name in C."""

    which: Literal["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
    kinds = "f"

    def evaluate(self, *inputs: Array) -> Any:
        return getattr(np, self.which)(inputs[0].astype(np.float64))


class Not(Elementwise):
    function, kinds = np.logical_not, "b"


class And(Elementwise):
    function, kinds, commutative = np.bitwise_and, "biu", True


class Or(Elementwise):
    function, kinds, commutative = np.bitwise_or, "biu", True


class Xor(Elementwise):
    function, kinds, commutative = np.bitwise_xor, "biu", True


@dataclass(frozen=True)
class Shift(Elementwise):
    """Arithmetic for signed integers. An amount that is negative or too large shifts all out."""

    left: bool
    kinds = "iu"

    def evaluate(self, *inputs: Array) -> Any:
        return np.left_shift(*inputs) if self.left else np.right_shift(*inputs)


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
    function, on_dims, reads_bits = np.where, _choose, True

    def dtype_of(self, need: Needs, *inputs: TensorType) -> DType:
        need.kind("b", inputs[0])
        need.kind("biuf", *inputs[1:])
        return inputs[1].dtype


def _rounded(x: Array, form: elements.FloatFormat) -> Array:
    """`ml_dtypes` would round a double to float32 first, and so twice."""
    x = x.astype(np.float64)
    last_place = np.maximum(np.frexp(x)[1] - 1, 1 - form.bias) - form.mantissa_bits
    return np.asarray(np.ldexp(np.rint(np.ldexp(x, -last_place)), last_place))


@dataclass(frozen=True)
class Cast(Elementwise):
    """Integers wrap around. A float that an integer type cannot hold gives an unspecified number.

    One that a float type cannot hold gives infinity, failing that NaN, and failing that the limit.
    """

    dtype: DType

    def dtype_of(self, need: Needs, *inputs: TensorType) -> DType:
        return self.dtype

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        if elements.is_narrow(self.dtype):
            if elements.kind(self.dtype) != "f":
                # Unspecified, but ONNX's own cases expect a float that is out of range to wrap.
                fits = x.dtype.kind != "f" or abs(x) < np.float32(2**31)
                x = np.where(fits, x, 0).astype(I32)
            elif (form := elements.float_format(self.dtype)) and x.dtype != F32:
                x = _rounded(x, form)
        return x.astype(self.dtype)

    def track(self, *inputs: Array) -> Array | None:
        return inputs[0] if self.dtype in (I32, I64) else None
