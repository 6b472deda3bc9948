"""Element-wise operators, casts and reductions. None has a result that ONNX leaves open."""

import numpy as np
from onnx import helper

from tests.differential.case import kind_of
from tests.differential.draft import largest

FUNCTIONS = """Relu Relu Sigmoid Tanh Erf Exp Log Sqrt Neg Abs Floor Ceil Round Sign Reciprocal Sin
Cos Atan Softplus Softsign HardSwish HardSigmoid LeakyRelu Elu Selu Gelu Mish IsNaN IsInf"""
REDUCTIONS = "Sum Sum Mean Mean Max Min L1 L2 SumSquare LogSumExp"


def number(value, x):
    return f"array({value}, '{x.dtype}')"


def bounded(x, low, high):
    """Casts of NaN, and of what is out of range, are unspecified."""
    return f"Clip(Where(IsNaN({x}), {number(1, x)}, {x}), {number(low, x)}, {number(high, x)})"


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def unary(d):
    x = d.value()
    names = {"f": FUNCTIONS, "i": "Neg Abs Sign BitwiseNot Relu", "u": "BitwiseNot", "b": "Not"}
    d.add(f"{d.pick(*names[x.kind].split())}({x})")


def binary(d):
    x = d.value()
    names = ["And", "Or", "Xor"] if x.kind == "b" else ["Add", "Add", "Sub", "Mul", "Mul", "Div"]
    names += ["Pow"] if x.kind == "f" else []
    names += ["Max", "Min"] if x.kind != "b" else []
    names += ["BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod"] if x.kind in "iu" else []
    a, b = d.chance.sample([x, d.partner(x)], 2)
    name = d.pick(*names)
    if name in ("Div", "Mod") and x.kind != "f":
        b = f"BitwiseOr({b}, {number(1, x)})"  # A zero would be an error.
    d.add(f"{name}({a}, {b})")


def with_number(d):
    x = d.value("iuf")
    n = number(d.pick(0, 1, 2, 3, *([0.5, -1, -0.5, 1.7] if x.kind == "f" else [7])), x)
    by = number(4, x) if x.kind != "f" and n == number(0, x) else n
    forms = [f"{x} * {n}", f"{x} + {n}", f"{n} - {x}", f"{x} / {by}", f"Pow({x}, {n})"]
    forms += [f"Clip({x}, {n}, {number(6, x)})", f"Mod({x}, {by}, fmod=1)"]
    forms += [f"BitShift({x}, {n}, direction='{d.pick('LEFT', 'RIGHT')}')"] * (x.kind == "u")
    d.add(d.pick(*forms))


def select(d):
    x = d.value("iuf")
    test = d.add(f"{d.pick('Less', 'Greater', 'Equal', 'LessOrEqual')}({x}, {d.partner(x)})")
    if d.maybe(0.8):
        d.add(f"Where({test}, {x}, {d.partner(x)})")


def cast(d):
    x, dtype = d.value(), d.pick(*d.dtypes)
    if x.kind == "f" and d.maybe(0.2):
        d.add(f"Cast(Cast({x}, to={d.pick('BFLOAT16', 'FLOAT16')}), to=FLOAT)")
    elif x.kind == "f" and kind_of(dtype) in "iu":
        d.add(f"Cast({bounded(x, 0 if dtype[0] == 'u' else -100, 100)}, to={code(dtype)})")
    else:
        d.add(f"Cast({x}, to={code(dtype)})")


def reduce(d):
    x = d.value("iuf", range(1, 6))
    axes = d.chance.sample(range(x.rank), d.pick(1, 1, d.chance.randint(1, x.rank)))
    names = REDUCTIONS.split() if x.kind == "f" else ["Sum", "Max", "Min", "Prod"]
    # A long product of floats overflows or not, as its order has it.
    names += ["Prod"] * (largest([x.shape[axis] for axis in axes]) < 6)
    d.add(f"Reduce{d.pick(*names)}({x}, {axes}, keepdims={d.pick(0, 1)})")


def accumulate(d):
    x = d.value("if", range(1, 6))
    d.add(f"CumSum({x}, {d.axis(x)}, exclusive={d.pick(0, 1)}, reverse={d.pick(0, 1)})")


def order(d):
    x = d.value("iuf", range(1, 6))
    axis, flag = d.axis(x), d.pick(0, 1)
    if d.maybe():
        d.add(f"TopK({x}, [{d.pick(1, 2, 3, 7, 16)}], axis={axis}, largest={flag})", results=2)
    else:
        options = f"axis={axis}, keepdims={d.pick(0, 1)}, select_last_index={flag}"
        d.add(f"Arg{d.pick('Max', 'Min')}({x}, {options})")


MOVES = (*[unary, binary] * 5, *[with_number, select, cast, reduce] * 2, reduce, accumulate, order)
