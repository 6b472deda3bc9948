"""Arithmetic and comparisons of two quantised tensors, element by element."""

from __future__ import annotations

import operator
from dataclasses import replace

from plait.frontends.tflite.operation import Operation
from plait.frontends.tflite.operators.fused import activation_range
from plait.frontends.tflite.quantised.coding import INT8_TYPES, Coding, codings
from plait.frontends.tflite.quantised.fixed_point import Multiplier, divided, scaled
from plait.frontends.tflite.registry import LOWERINGS, quantised
from plait.ir import Value


def _widened(op: Operation, index: int, coding: Coding, bits: int, ratio: float) -> Value:
    """An input's steps times 2**bits, and then times the ratio."""
    b, steps = op.b, coding.steps(op.b, op.input(index))
    if ratio == 0.5 and bits:
        return steps * (1 << bits - 1)
    return scaled(b, steps * (1 << bits), Multiplier.of(ratio), signed=coding.zero > coding.lowest)


def _in_one_scale(op: Operation, bits: int) -> tuple[Value, Value, float]:
    """Both inputs with so many bits below the point, and the real size of their common step."""
    first, second, _ = codings(op, 2)
    common = 2 * float(max(first.scale, second.scale))
    x = _widened(op, 0, first, bits, float(first.scale) / common)
    y = _widened(op, 1, second, bits, float(second.scale) / common)
    return x, y, common / 2**bits


def _shifted(op: Operation) -> list[Value] | None:
    """The steps of both inputs in the result's scale, if the kernel gets there by one shift."""
    *sources, result = codings(op, 2)
    if result.dtype.itemsize == 1 or not op.options.pot_scale_int16 or result.exponent is None:
        return None
    shifts = [result.exponent - each.exponent for each in sources if each.exponent is not None]
    if len(shifts) < 2 or min(shifts) != 0 or max(shifts) > 30:
        return None
    steps = (source.steps(op.b, op.input(index)) for index, source in enumerate(sources))
    return [divided(op.b, x, bits) for x, bits in zip(steps, shifts, strict=True)]


@quantised("ADD", "SUB")
def add(op: Operation) -> Value:
    b, result = op.b, Coding.of(op.result())
    combine = operator.add if op.type == "ADD" else operator.sub
    if pair := _shifted(op):
        return result.stored(b, combine(pair[0], pair[1]), activation_range(op))
    x, y, step = _in_one_scale(op, 20 if result.dtype.itemsize == 1 else 15)
    by = Multiplier.of(step / float(result.scale))
    return result.rescaled(b, combine(x, y), by, activation_range(op))


@quantised("SQUARED_DIFFERENCE")
def squared_difference(op: Operation) -> Value:
    b, result = op.b, Coding.of(op.result(), INT8_TYPES)
    x, y, step = _in_one_scale(op, 7)
    difference, by = x - y, Multiplier.of(step * step / float(result.scale))
    return result.rescaled(b, difference * difference, by)


@quantised("MUL")
def mul(op: Operation) -> Value:
    b = op.b
    first, second, result = map(Coding.of, (op.tensor(0), op.tensor(1), op.result()))
    product = first.steps(b, op.input(0)) * second.steps(b, op.input(1))
    by = first.multiplier_to(result, second.scale)
    return result.rescaled(b, product, by, activation_range(op))


@quantised("DIV")
def div(op: Operation) -> Value:
    """Within a step of the kernel's reciprocal in fixed point. A division by zero saturates."""
    b, (first, second, result) = op.b, codings(op, 2, INT8_TYPES)
    quotient = first.real(b, op.input(0)) / second.real(b, op.input(1))
    return result.rounded(b, quotient / float(result.scale), activation_range(op))


@quantised("MINIMUM", "MAXIMUM")
def extreme(op: Operation) -> Value:
    """The kernels compare stored integers, and leave it to converters to give them one scale."""
    codings(op, 2)
    return _as_plain(op)


@quantised("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def comparison(op: Operation) -> Value:
    """The kernels compare the real numbers, rounded to eight bits below the point."""
    pair = [Coding.of(op.tensor(index), INT8_TYPES) for index in (0, 1)]
    values = [_widened(op, i, coding, 8, float(coding.scale)) for i, coding in enumerate(pair)]
    return _as_plain(replace(op, values=values))


def _as_plain(op: Operation) -> Value:
    result = LOWERINGS[op.type]["plain"](op)
    assert isinstance(result, Value)
    return result
