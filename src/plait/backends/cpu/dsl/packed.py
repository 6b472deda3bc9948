"""Arithmetic on words: lanes of 32 bits, each of which packs four int8 or two bfloat16.

Integer results are the same on every target, whether or not it has a dot product.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import add

import numpy as np

from plait.backends.cpu.dsl.emitter import TraceError, type_text
from plait.backends.cpu.dsl.expr import Expr
from plait.backends.cpu.target import Dot
from plait.ir import F32, I32, I64, DType

# How generated code holds a bfloat16.
BFLOAT: DType = np.dtype(np.uint16)

SIGN_BITS = 0x80808080 - 2**32


def dot(total: Expr, x: Expr, weights: Expr, dtype: DType) -> Expr:
    """Adds to each lane the products of the elements in its words.

    `dtype` is that of x's elements. Weights are of that type too, or int8 beside bytes, which are
    read as `Target.byte_type` says.
    """
    f = total.f
    if dtype == F32:
        return f.fma(x, weights, total)
    if dtype == BFLOAT:
        if not (instruction := f.target.dot("bfloat")):
            raise TraceError(f"{f.target.name} cannot multiply bfloat16")
        return _apply(instruction, total, x, weights)
    if instruction := f.target.dot("i8"):
        return _apply(instruction, total, as_read(x, dtype), weights)
    x, dtype = as_read(x, dtype), f.target.byte_type(dtype)
    if instruction := f.target.dot("i16"):
        halves = _bytes_of(x, f"{dtype.kind}2"), _bytes_of(weights, "i2")
        for pair in zip(*halves, strict=True):
            total = _apply(instruction, total, *(half.regrouped(I32) for half in pair))
        return total.pinned() if f.target.sums_pairs else total
    for a, b in zip(_bytes_of(x, f"{dtype.kind}4"), _bytes_of(weights, "i4"), strict=True):
        total += a.astype(I32) * b
    return total


def dot_in_pairs(total: Expr, xs: Sequence[Expr], weights: Sequence[Expr], dtype: DType) -> Expr:
    """As `dot`, for several words at once. The weights must keep each half's sum within 16 bits."""
    f, instruction = total.f, total.f.target.dot("u8")
    assert instruction
    products = map(partial(pair_products, instruction), (as_read(x, dtype) for x in xs), weights)
    ones = f.lift(0x10001, I32).spread(total.lanes)
    return short_fma(reduce(add, products).regrouped(I32), ones, total).pinned()


def as_read(words: Expr, dtype: DType) -> Expr:
    """With bytes in the type that `Target.byte_type` names."""
    is_offset = dtype.itemsize == 1 and words.f.target.byte_type(dtype) != dtype
    return words ^ SIGN_BITS if is_offset else words


def short_fma(x: Expr, weights: Expr, total: Expr) -> Expr:
    """For int32 that int16 could hold. Even a negative weight has zeros in its upper half."""
    if instruction := total.f.target.dot("i16"):
        return _apply(instruction, total, x, weights)
    return total + x * ((weights << 16) >> 16)


def fixed_mul(x: Expr, y: Expr) -> Expr:
    """The even lanes and the odd ones are multiplied apart, so that none has to move."""
    a, b = (each.regrouped(I64) for each in (x, y))
    even = (((a << 32) >> 32) * ((b << 32) >> 32) + (1 << 30)) << 1
    odd = ((a >> 32) * (b >> 32) + (1 << 30)) << 1
    upper_halves = [lane | 1 if lane % 2 == 0 else x.lanes + lane for lane in range(x.lanes)]
    return even.regrouped(I32).shuffle(odd.regrouped(I32), upper_halves)


def to_bfloat(x: Expr) -> Expr:
    """To the nearest. As in the products, a subnormal may become zero."""
    vector = f"<{x.lanes} x bfloat>"
    rounded = x.f.emitter.define(f"fptrunc {x} to {vector}")
    return x.derive(f"bitcast {vector} {rounded} to {type_text(BFLOAT, x.lanes)}", BFLOAT)


def from_float16(x: Expr) -> Expr:
    halves = "half" if x.lanes == 1 else f"<{x.lanes} x half>"
    read = x.f.emitter.define(f"bitcast {x} to {halves}")
    return x.derive(f"fpext {halves} {read} to {type_text(F32, x.lanes)}", F32)


def pair_products(instruction: Dot, unsigned: Expr, signed: Expr) -> Expr:
    """In each lane of 16 bits, the sum of the products of its two bytes. It must not overflow."""
    f, short = unsigned.f, np.dtype(np.int16)
    x, y = (words.regrouped(np.dtype(np.int8)) for words in (unsigned, signed))
    result = type_text(short, 2 * unsigned.lanes)
    f.emitter.declare(result, instruction.intrinsic, [x.type, y.type])
    name = f.emitter.define(f"call {result} @{instruction.intrinsic}({x}, {y})")
    return Expr(f, name, short, 2 * unsigned.lanes)


def from_bfloat(x: Expr) -> Expr:
    return (x.astype(I32) << 16).reinterpret(F32)


def _bytes_of(words: Expr, wider: str) -> list[Expr]:
    """For each position of a byte within the `wider` type, the bytes there, extended to it."""
    parts = words.regrouped(np.dtype(wider))
    top = 8 * parts.dtype.itemsize - 8
    return [(parts << top - start) >> top for start in range(0, top + 1, 8)]


def _apply(instruction: Dot, total: Expr, x: Expr, y: Expr) -> Expr:
    emitter, count = total.f.emitter, total.lanes * (4 if instruction.element == "i8" else 2)
    vector = total.type if instruction.takes_words else f"<{count} x {instruction.element}>"
    operands = [(total.type, total.name)] * instruction.accumulates
    operands += [(vector, emitter.define(f"bitcast {each} to {vector}")) for each in (x, y)]
    emitter.declare(total.type, instruction.intrinsic, [kind for kind, _ in operands])
    listed = ", ".join(map(" ".join, operands))
    result = total.derive(f"call {total.type} @{instruction.intrinsic}({listed})")
    return result if instruction.accumulates else total + result
