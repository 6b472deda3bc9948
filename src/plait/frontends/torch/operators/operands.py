"""What the families share: the types that they compute in, axes, and limits on arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from plait.frontends.torch.registry import AtenCall
from plait.ir import BOOL, F32, I32, Dim, DType, Poly, Value, dims, elements
from plait.ops import Builder
from plait.support.errors import UnsupportedError

Scalar: TypeAlias = Poly | float
Operand: TypeAlias = Value | Scalar


def working_type(dtype: DType) -> DType:
    return I32 if dtype == BOOL else elements.wide(dtype)


def widen(b: Builder, x: Value) -> Value:
    return b.cast(x, working_type(x.dtype))


def working(c: AtenCall, given: Operand) -> Value:
    """Promoted to the result's type, and widened."""
    return widen(c.b, c.operand(given))


def is_scalar(given: Operand) -> bool:
    return not isinstance(given, Value) or given.rank == 0


def factor(c: AtenCall, given: Operand) -> Value:
    """As `working`, but a scalar is not rounded to 16 bits on its way.

    PyTorch's CPU kernels do so for what they multiply or divide by, and for nothing else.
    """
    stays_wide = is_scalar(given) and elements.is_half(c.dtype)
    return c.operand(given, F32) if stays_wide else working(c, given)


def scaled(c: AtenCall, x: Value, by: Scalar) -> Value:
    return x if by == 1 else x * factor(c, by)


def is_float(x: Value) -> bool:
    return elements.kind(x.dtype) == "f"


def decline_if(condition: object, reason: str) -> None:
    if condition:
        raise UnsupportedError(reason)


def fixed(sizes: Sequence[Dim], what: str) -> tuple[int, ...]:
    decline_if(any(isinstance(size, Poly) for size in sizes), f"{what} must be fixed")
    return dims.known(sizes)


def axis_of(b: Builder, dim: int, rank: int) -> int:
    """PyTorch lets a tensor without axes be addressed as if it had one."""
    (axis,) = fixed([dim], "its axis")
    return b.need.axis(axis, max(rank, 1))


def with_axis(b: Builder, x: Value) -> Value:
    return b.reshape(x, x.shape or (1,))


def as_result(c: AtenCall, y: Value, index: int = 0) -> Value:
    """In the type and the shape that PyTorch expects."""
    expected = c.result(index)
    return c.b.reshape(c.b.cast(y, expected.dtype), expected.shape)
