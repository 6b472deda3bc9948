"""Forms of the element-wise ops."""

from __future__ import annotations

import numpy as np

from plait import ops
from plait.backends.delegates.export.writer import NoForm, OnnxTensor, Writer, form
from plait.ir import BOOL, F32, I32, Op, Value, elements
from plait.ops.conversion import Widen
from plait.ops.elementwise import Expm1, Log1p, Mod, Round, Shift, Trigonometric, Xor


@form(ops.Add, ops.Sub, ops.Mul, ops.Min, ops.Max, ops.Neg, ops.Abs, ops.Not)
@form(ops.Floor, ops.Ceil, Round, ops.Sqrt, ops.Exp, ops.Log, ops.Sin, ops.Cos, ops.Tanh, ops.Erf)
def same_name(w: Writer, op: Op, *inputs: Value) -> OnnxTensor:
    return w.op(op.name, *inputs)


@form(ops.Equal, ops.Less, ops.LessEqual, ops.IsNaN)
def predicate(w: Writer, op: Op, *inputs: Value) -> OnnxTensor:
    return w.test(op.name.replace("LessEqual", "LessOrEqual"), *inputs)


@form(ops.And, ops.Or, Xor)
def logic(w: Writer, op: Op, a: Value, b: Value) -> OnnxTensor:
    return w.op(op.name if a.dtype == BOOL else f"Bitwise{op.name}", a, b)


@form(Trigonometric)
def trigonometric(w: Writer, op: Trigonometric, x: Value) -> OnnxTensor:
    return w.op(op.which.capitalize(), x)


@form(Expm1)
def expm1(w: Writer, op: Op, x: Value) -> OnnxTensor:
    """tanh(x / 2) * (exp(x) + 1), in which nothing cancels."""
    return w.op("Mul", w.op("Tanh", w.op("Mul", x, 0.5)), w.op("Add", w.op("Exp", x), 1))


@form(Log1p)
def log1p(w: Writer, op: Op, x: Value) -> OnnxTensor:
    """Near zero it is 2 * atanh(x / (x + 2)), in which nothing cancels."""
    near = w.op("Mul", w.op("Atanh", w.op("Div", x, w.op("Add", x, 2))), 2)
    return w.where(w.test("Less", w.op("Abs", x), 0.5), near, w.op("Log", w.op("Add", x, 1)))


@form(ops.Pow)
def power(w: Writer, op: Op, x: Value, exponent: Value) -> OnnxTensor:
    if elements.kind(x.dtype) != "f":
        raise NoForm("ONNX does not say that powers of integers wrap around")
    return w.op("Pow", x, exponent)


def _safe_divisor(w: Writer, divisor: Value) -> tuple[OnnxTensor, OnnxTensor | None]:
    """With 1 in place of 0 and -1, by which a processor may refuse to divide; and those places."""
    traps = (0, -1) if divisor.dtype.kind == "i" else (0,)
    if divisor.data is not None and not np.isin(divisor.data, traps).any():
        return w.tensor(divisor), None
    replaced = w.chain("Or", (w.test("Equal", divisor, trap) for trap in traps))
    return select(w, replaced, w.constant(1, divisor.dtype), divisor), replaced


@form(ops.Div)
def divide(w: Writer, op: Op, a: Value, b: Value) -> OnnxTensor:
    if elements.kind(a.dtype) == "f":
        return w.op("Div", a, b)
    divisor, replaced = _safe_divisor(w, b)
    quotient = w.op("Div", a, divisor)
    # For 0 and -1, the product is the quotient.
    return select(w, replaced, w.op("Mul", a, b), quotient) if replaced else quotient


@form(Mod)
def remainder(w: Writer, op: Mod, a: Value, b: Value) -> OnnxTensor:
    if elements.kind(a.dtype) == "f":
        rest = w.op("Mod", a, b, fmod=1)
    else:
        # `Mod` may pass through float64.
        divisor, _ = _safe_divisor(w, b)
        rest = w.op("Sub", a, w.op("Mul", w.op("Div", a, divisor), divisor))
    if not op.floored or a.dtype.kind == "u":
        return rest
    signs_differ = w.op("Xor", w.test("Less", rest, 0), w.test("Less", b, 0))
    wrong_side = w.op("And", signs_differ, w.op("Not", w.test("Equal", rest, 0)))
    return select(w, wrong_side, w.op("Add", rest, b), rest)


@form(Shift)
def shift(w: Writer, op: Shift, x: Value, amount: Value) -> OnnxTensor | None:
    if x.dtype.kind != "u":
        return None
    bits = elements.bit_width(x.dtype)
    direction = "LEFT" if op.left else "RIGHT"
    shifted = w.op("BitShift", x, w.op("BitwiseAnd", amount, bits - 1), direction=direction)
    return w.op("Mul", shifted, w.cast(w.test("Less", amount, bits), x.dtype))


def select(
    w: Writer, condition: Value | OnnxTensor, a: Value | OnnxTensor, b: Value | OnnxTensor
) -> OnnxTensor:
    """`Where`, through a type for which runtimes have it."""
    carrier = {"?": I32, "h": I32, "H": I32, "e": F32, "E": F32}.get(a.dtype.char, a.dtype)
    return w.cast(w.where(condition, w.cast(a, carrier), w.cast(b, carrier)), a.dtype)


@form(ops.Where)
def where(w: Writer, op: Op, condition: Value, a: Value, b: Value) -> OnnxTensor:
    return select(w, condition, a, b)


@form(ops.Cast, Widen)
def cast(w: Writer, op: Op, x: Value) -> OnnxTensor:
    dtype = w.node.output.dtype
    if elements.is_half(dtype) and not np.can_cast(elements.wide(x.dtype), F32):
        raise NoForm(f"a cast from {x.dtype} to {dtype} may round twice")
    if dtype == BOOL and elements.kind(x.dtype) == "f":
        return w.op("Not", w.test("Equal", w.cast(x, elements.wide(x.dtype)), 0))
    return w.cast(x, dtype)
