"""Comparisons, choices, and operators on bits."""

from __future__ import annotations

import math
from functools import partial

import torch

from plait import ops
from plait.frontends.torch.operators.operands import Operand, is_float, widen
from plait.frontends.torch.registry import AtenCall, lowers
from plait.frontends.torch.tensors import dtype_of, torch_dtype
from plait.ir import BOOL, Op, Poly, Value
from plait.ops.elementwise import Shift, Xor


def _stand_in(given: Operand) -> torch.Tensor | float:
    """Promotion looks only at the type, and at whether there are axes."""
    if not isinstance(given, Value):
        return 1 if isinstance(given, Poly) else given
    return torch.empty((1,) * min(given.rank, 1), dtype=torch_dtype(given.dtype), device="meta")


def compare(op: Op, c: AtenCall, x: Operand, y: Operand) -> Value:
    dtype = dtype_of(torch.result_type(_stand_in(x), _stand_in(y)))
    return c.b.apply(op, *(widen(c.b, c.operand(each, dtype)) for each in (x, y)))


def compare_reversed(op: Op, c: AtenCall, x: Operand, y: Operand) -> Value:
    return compare(op, c, y, x)


@lowers("ne.Tensor", "ne.Scalar")
def not_equal(c: AtenCall, x: Operand, y: Operand) -> Value:
    return ~compare(ops.Equal(), c, x, y)


@lowers("isnan.default")
def is_nan(c: AtenCall, x: Value) -> Value:
    return c.b.apply(ops.IsNaN(), x) if is_float(x) else not_equal(c, x, x)


@lowers("isinf.default")
def is_infinite(c: AtenCall, x: Value) -> Value:
    if not is_float(x):
        return not_equal(c, x, x)
    return c.b.elementwise(ops.Equal(), c.b.apply(ops.Abs(), x), math.inf)


@lowers("where.self")
def where(c: AtenCall, condition: Value, x: Operand, y: Operand) -> Value:
    return c.b.where(c.operand(condition, BOOL), c.operand(x), c.operand(y))


@lowers("logical_not.default", "bitwise_not.default")
def invert(c: AtenCall, x: Value) -> Value:
    if c.dtype == BOOL:
        return ~c.operand(x)
    return c.b.apply(Xor(), x, c.operand(-1))


def bitwise(op: Op, c: AtenCall, x: Operand, y: Operand) -> Value:
    """A logical operator is this too, since its result makes its operands booleans."""
    return c.b.apply(op, c.operand(x), c.operand(y))


for _name, _lowering in {
    "eq": partial(compare, ops.Equal()),
    "lt": partial(compare, ops.Less()),
    "le": partial(compare, ops.LessEqual()),
    "gt": partial(compare_reversed, ops.Less()),
    "ge": partial(compare_reversed, ops.LessEqual()),
    "__lshift__": partial(bitwise, Shift(left=True)),
    "__rshift__": partial(bitwise, Shift(left=False)),
}.items():
    lowers(f"{_name}.Tensor", f"{_name}.Scalar")(_lowering)
for _name, _op in {"and": ops.And(), "or": ops.Or(), "xor": Xor()}.items():
    lowers(f"bitwise_{_name}", f"logical_{_name}")(partial(bitwise, _op))
lowers("bitwise_left_shift")(partial(bitwise, Shift(left=True)))
lowers("bitwise_right_shift")(partial(bitwise, Shift(left=False)))
