"""The GEMM of float32 rows and packed weights, against plain NumPy and between guard pages."""

import numpy as np
import pytest

from plait.compiler.pipeline import compile_module
from plait.ir import F32, Module, TensorType, Value
from plait.ops import Builder
from plait.ops.blocks import DequantisingMatMul
from plait.support.options import Options
from tests.backends.cpu.guards import assert_close, load_guarded, run_guarded
from tests.backends.cpu.inspection import kernels
from tests.backends.cpu.test_blocks import random_matrix
from tests.models import model, noise


def layer(depth, columns, bits, block, points="", scale_type="f4"):
    """A node's text and its weights, and those as floats."""
    random, blocks = np.random.default_rng(0), -(-depth // block)

    def packed(numbers):
        whole = np.pad(numbers, [(0, 0), (0, -numbers.shape[1] % (8 // bits))])
        return (whole.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype("u1")

    levels = random.integers(0, 2**bits, (columns, blocks * block))
    zeros = random.integers(0, 2**bits, (columns, blocks))
    scales = noise(columns, blocks).astype(scale_type).astype(F32)
    tensors = {"W": packed(levels).reshape(columns, blocks, -1), "S": scales}
    if points == "floats":
        tensors["Z"] = zeros = (zeros + noise(columns, blocks)).astype(F32)
    elif points:
        tensors["Z"] = packed(zeros)
    else:
        zeros[:] = 2 ** (bits - 1)
    weights = (levels - zeros.repeat(block, 1)) * scales.repeat(block, 1).astype(float)
    attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
    text = f"microsoft.MatMulNBits(x, {', '.join(tensors)}, {attributes})"
    return text, tensors, weights[:, :depth]


@pytest.mark.parametrize(
    "form",
    [
        (1100, 67, 4, 32),
        (17, 1, 4, 16, "levels", "f2"),
        (600, 33, 2, 256, "levels"),
        (192, 64, 8, 64, "floats"),
    ],
    ids=str,
)
def test_any_number_of_rows_gives_each_the_same_bits(form, target):
    (depth, columns, *_), (text, tensors, weights) = form, layer(*form)
    inputs = {"x": f"float32[m, {depth}]", "r": f"float32[m, {columns}]"}
    bias, x, r = noise(columns), noise(131, depth), noise(131, columns, seed=1)
    loaded = load_guarded(model(f"y = Relu({text} + B) + r", **inputs, **tensors, B=bias))
    whole = run_guarded(loaded, {"x": x, "r": r}, at_end=False)["y"]
    assert_close(whole, (np.maximum(x @ weights.T + bias, 0) + r).astype(F32))
    for count in (0, 1, 2, 5, 7, 13):
        part = run_guarded(loaded, {"x": x[:count], "r": r[:count]}, at_end=True)["y"]
        np.testing.assert_array_equal(part, whole[:count])


@pytest.mark.parametrize("shape", [(48,), (3, 3, 48)])
def test_fixed_shapes(shape, target):
    (text, tensors, weights), x = layer(48, 19, 4, 16), noise(*shape)
    loaded = load_guarded(model(f"y = {text}", x=f"float32{list(shape)}", **tensors))
    assert_close(run_guarded(loaded, {"x": x}, at_end=True)["y"], (x @ weights.T).astype(F32))


def test_it_takes_its_epilogue():
    text, tensors, _ = layer(64, 40, 4, 32)
    found = kernels(f"y = Relu({text} + B)", x="float32[b, m, 64]", B=noise(40), **tensors)
    assert found == ["dequantising_gemm"]


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1"])
def test_it_follows_any_description(name):
    (matrix, weights), b = random_matrix(name, 9, 64), Builder()
    x = Value(TensorType(F32, (3, 64)), name="x")
    segments = map(b.constant, matrix.encoding.split(matrix.stored))
    graph = b.graph([x], [b.apply(DequantisingMatMul(matrix.encoding), x, *segments)])
    program = compile_module(Module(graph, ("y",)), Options(backends=("cpu",), strict=True)).program
    (y,) = program.run({"x": noise(3, 64)})
    assert_close(y, noise(3, 64) @ weights.T)
