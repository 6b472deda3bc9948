"""`Where`, and the phase of a spectrum, which PyTorch's exporters spell with it.

They write atan2(y, x) as `Where(x < 0, Where(y > 0, a + π, a - π), a)`, with a = atan(y / x). At
y = 0 that gives -π for PyTorch's π, and NaN for its 0. The first and last bins of a real signal
have just that y, so a vocoder would get phases that it was never trained on. ONNX Runtime leaves
rounding noise there, so the file does not decide those phases, and Plait gives PyTorch's. Anywhere
else the nodes mean what they say.
"""

from __future__ import annotations

import math

from plait import ops
from plait.frontends.onnx.operators.registry import lowers
from plait.frontends.onnx.operators.spectra import is_spectrum
from plait.ir import Op, Value
from plait.ops import Builder
from plait.ops.elementwise import Trigonometric


@lowers("Where")
def where(b: Builder, condition: Value, chosen: Value, other: Value) -> Value:
    """The atan2 that PyTorch exports gives PyTorch's phase where a Fourier transform's imaginary
    part is exactly zero: π or 0, and not -π or NaN.
    """
    y = b.where(condition, chosen, other)
    imaginary = _ordinate_of_atan2(condition, chosen, other)
    if imaginary and is_spectrum(_source(imaginary)):
        on_axis = b.where(condition, b.constant(math.pi, y.dtype), 0)
        return b.where(b.elementwise(ops.Equal(), imaginary, 0), on_axis, y)
    return y


def _operands(x: Value, op: Op) -> tuple[Value, ...]:
    return tuple(x.node.inputs) if x.node and x.op == op else ()


def _ordinate_of_atan2(is_left: Value, turned: Value, angle: Value) -> Value | None:
    match _operands(angle, Trigonometric("atan")), _operands(turned, ops.Where()):
        case (slope,), (is_upper, upper, lower):
            pass
        case _:
            return None
    if not (parts := _operands(slope, ops.Div())):
        return None
    y, x = parts
    fits = (
        _is(is_left, ops.Less(), x, 0)
        and _is(is_upper, ops.Less(), 0, y)
        and _is(upper, ops.Add(), angle, math.pi)
        and _is(lower, ops.Sub(), angle, math.pi)
    )
    return y if fits else None


def _is(result: Value, op: Op, *expected: Value | float) -> bool:
    def fits(x: Value, wanted: Value | float) -> bool:
        if isinstance(wanted, Value):
            return x is wanted
        return x.scalar is not None and math.isclose(x.scalar, wanted, rel_tol=1e-3)

    found = _operands(result, op)
    return bool(found) and all(map(fits, found, expected))


def _source(x: Value) -> Value:
    """What it was picked from, converted from or scaled from. None of that changes a zero."""
    while x.node and x.node.inputs:
        if not isinstance(x.op, ops.Movement | ops.Gather | ops.Cast | ops.Mul | ops.Div):
            break
        x = x.node.inputs[0]
    return x
