"""The operators that ONNX Runtime's quantiser writes."""

import numpy as np

from tests.differential.moves import layers
from tests.differential.moves.microsoft import listed, optional

BYTES = ("uint8", "int8")
# No ratio of them is simple, since either runtime may break a tie in its own way.
SCALES = (0.0173, 0.0311, 0.0529, 0.1097)


def coding(d, dtype):
    """A scale and a zero point."""
    return f"{d.pick(*SCALES)}, {zero_point(d, dtype)}"


def zero_point(d, dtype):
    return f"array({d.pick(0, 3, 100, 128 if dtype == 'uint8' else -20)}, '{dtype}')"


def quantised(d, ranks=range(1, 6), dtype=None):
    """Bytes that the graph has already, or that it makes from floats."""
    known = [x for x in d.values if x.dtype in ([dtype] if dtype else BYTES) and x.rank in ranks]
    if known and d.maybe(0.8):
        return known[-1]
    x, dtype = d.value("f", ranks, "float32"), dtype or d.pick(*BYTES)
    return d.add(f"microsoft.QuantizeLinear({x}, {coding(d, dtype)})")


def convert(d):
    x = quantised(d)
    axis = d.axis(x)
    scale = d.weight("float32", [x.shape[axis]], 0.01)
    along = f"Abs({scale}) + 0.01, {d.codes(x.dtype, [x.shape[axis]])}, axis={axis}"
    y = d.add(f"microsoft.DequantizeLinear({x}, {d.pick(coding(d, x.dtype), along)})")
    if d.maybe(0.3):
        d.add(f"microsoft.QuantizeLinear({y} * 0.77, {along})")


def binary(d):
    x = quantised(d)
    operands = [f"{each}, {coding(d, x.dtype)}" for each in (x, d.partner(x))]
    d.chance.shuffle(operands)
    operands = listed(*operands, coding(d, x.dtype))
    where = f"Where({d.partner(x, 'bool')}, {operands})"
    d.add("microsoft.QLinear" + d.pick(f"Add({operands})", f"Mul({operands})", where))


def activate(d):
    x = quantised(d)
    given, unit = (
        f"{x}, {coding(d, x.dtype)}",
        f"{1 / 256}, array({np.iinfo(x.dtype).min}, '{x.dtype}')",
    )
    leaky = f"LeakyRelu({given}, {coding(d, x.dtype)}, alpha={d.pick(0.013, 0.31)})"
    softmax = f"Softmax({given}, {unit}, axis={d.axis(x)}, opset={d.pick(11, 13)})"
    d.add("microsoft.QLinear" + d.pick(leaky, f"Sigmoid({given}, {unit})", softmax))


def concatenate(d):
    x = quantised(d)
    axis = d.axis(x)
    shape = list(x.shape)
    shape[axis] = d.size()
    parts = [x, d.operand(x.dtype, shape), x][: d.pick(2, 3)]
    operands = listed(coding(d, x.dtype), *(f"{part}, {coding(d, x.dtype)}" for part in parts))
    d.add(f"microsoft.QLinearConcat({operands}, axis={axis})")


def pool(d):
    x = quantised(d, (3, 4, 4, 5))
    # At the input's own scale, half the means of two codes would be ties.
    given, result = coding(d, x.dtype), f"{d.pick(*SCALES) * 1.013}, {zero_point(d, x.dtype)}"
    operands = f"{x}, {given}, {result}, channels_last={d.pick(0, 1)}"
    sizes, options = layers.sweep(d, x, dilates=False)
    options += f", count_include_pad={d.pick(0, 1)}, ceil_mode={d.pick(0, 1)}"
    windowed = f"AveragePool({operands}, kernel_shape={sizes}, {options})"
    d.add("microsoft.QLinear" + d.pick(windowed, windowed, f"GlobalAveragePool({operands})"))


def weights(d, dtype, shape, columns):
    """Seven bits, since its kernels for CPUs without VNNI saturate on pairs of large products."""
    low, each = -64 if dtype == "int8" else 0, d.pick([], [columns])
    scale = f"Abs({d.weight('float32', each, 0.002)}) + 0.001"
    return d.codes(dtype, shape, low, low + 127), scale, d.codes(dtype, each, 0, 9)


def gemm(d):
    x, columns, swaps = quantised(d, (2,)), d.pick(*layers.CHANNELS), (d.pick(0, 1), d.pick(0, 1))
    shape = [x.shape[1 - swaps[0]], columns][:: -1 if swaps[1] else 1]
    operands = listed(x, coding(d, x.dtype), *weights(d, d.pick("int8", x.dtype), shape, columns))
    operands += f", {optional(d, d.codes('int32', [columns], -5000, 5000))}"
    operands += d.pick("", f", {coding(d, x.dtype)}")
    options = f"transA={swaps[0]}, transB={swaps[1]}, alpha={d.pick(1.0, 0.37)}"
    d.add(f"microsoft.QGemm({operands}, {options})")


def matmul_to_float(d):
    x, columns = quantised(d, (2, 3, 4)), d.pick(*layers.CHANNELS)
    w, scale, zero = weights(d, d.pick("int8", x.dtype), [x.shape[-1], columns], columns)
    zeros = optional(d, zero_point(d, x.dtype)), optional(d, zero)
    bias = optional(d, d.weight("float32", [columns]))
    d.add(f"microsoft.MatMulIntegerToFloat({listed(x, w, d.pick(*SCALES), scale, *zeros, bias)})")


def dynamic_matmul(d):
    x, columns = d.value("f", (2, 3, 4), "float32"), d.pick(*layers.CHANNELS)
    w, scale, zero = weights(d, d.pick(*BYTES), [x.shape[-1], columns], columns)
    bias = optional(d, d.weight("float32", [columns]))
    d.add(f"microsoft.DynamicQuantizeMatMul({listed(x, w, scale, optional(d, zero), bias)})")


MOVES = (*[binary, activate, pool] * 2, convert, concatenate, gemm, matmul_to_float, dynamic_matmul)
