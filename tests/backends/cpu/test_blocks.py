"""Block-quantised weights against the `gguf` package's own decoding, and plain NumPy."""

from itertools import pairwise

import gguf
import ml_dtypes
import numpy as np
import pytest

import plait
from plait.compiler.pipeline import compile_module
from plait.frontends.weights.matrices import Matrix
from plait.ir import F32, I64, Module, TensorType, Value, dims
from plait.ops import Builder
from plait.ops.blocks import BlockMatMul, DequantisingMatMul
from plait.ops.encodings import HALF, ggml_encodings
from plait.support.options import Options
from tests.backends.cpu.guards import _fenced_allocations, assert_close, fenced
from tests.backends.cpu.inspection import kernels
from tests.models import model, noise, run_onnxruntime

ROWS = 37


def random_matrix(name, rows, depth):
    """Any bits are a valid block, but for its floats."""
    encoding, random = ggml_encodings()[name], np.random.default_rng(0)
    stored = random.integers(0, 256, (rows, depth // encoding.superblock * encoding.size), np.uint8)
    for segment in encoding.split(stored):
        if segment.dtype == HALF:
            segment[...] = random.normal(0, 0.01, segment.shape).astype(np.float16).view(HALF)
    return Matrix(stored, encoding), gguf.dequantize(stored, gguf.GGMLQuantizationType[name])


def compiled(matrix, backend):
    x = Value(TensorType(F32, (dims.symbol("m"), matrix.shape[1])), name="x")
    ids = Value(TensorType(I64, (dims.symbol("n"),)), name="ids")
    b = Builder()
    with b.active():
        results = matrix.apply(b, x) + b.constant(np.arange(ROWS), F32), matrix.look_up(b, ids)
    options = Options(backends=(backend,), strict=True, threads=3)
    program = compile_module(Module(b.graph([x, ids], results), ("y", "rows")), options).program

    def run(x, ids):
        guarded = fenced(x.shape, x.dtype, at_end=True)
        guarded[...] = x
        with _fenced_allocations(at_end=True):
            return program.run({"x": guarded, "ids": np.array(ids)})

    return run


def rounded(x, block):
    blocks = x.reshape(len(x), x.shape[1] // block, block)
    peak = np.abs(blocks).max(-1, keepdims=True)
    levels = np.rint(blocks * (np.float32(127) / np.maximum(peak, np.float32(1e-30))))
    return (levels * (peak / 127)).reshape(x.shape).astype(float)


@pytest.mark.parametrize("name", ggml_encodings())
def test_each_encoding(name, backend):
    matrix, weights = random_matrix(name, ROWS, 512 if "K" in name else 96)
    run, x = compiled(matrix, backend), noise(23, matrix.shape[1])
    x[1, :32], x[2] = 0, np.sign(x[2])  # A block of zeros, and sums that are as large as can be.
    expected = rounded(x, matrix.encoding.layout.block) @ weights.T + np.arange(ROWS)
    whole, rows = run(x, [ROWS - 1, 0, 17])
    assert_close(whole, expected.astype(np.float32))
    assert_close(rows, weights[[ROWS - 1, 0, 17]])
    for count in (0, 1, 2, 4, 7) if backend == "cpu" else ():
        np.testing.assert_array_equal(run(x[:count], [0])[0], whole[:count])


def test_activations_too_small_to_scale_give_no_nan(backend):
    x = noise(2, 32) * np.float32(1e-38)
    x[:, 0] = 0
    y, _ = compiled(random_matrix("Q4_0", ROWS, 32)[0], backend)(x, [0])
    np.testing.assert_allclose(y, [np.arange(ROWS)] * 2, atol=1e-36)


@pytest.mark.parametrize("kind", [BlockMatMul, DequantisingMatMul])
@pytest.mark.parametrize("name", ["Q4_1", pytest.param("Q6_K", marks=pytest.mark.long)])
def test_several_matrices_in_one_gemm(name, kind, backend):
    """They start and end inside panels, and one panel holds rows of three."""
    matrix, weights = random_matrix(name, 75, 256)
    cuts, encoding = (0, 17, 18, 19, 56, 75), matrix.encoding
    x, b = Value(TensorType(F32, (dims.symbol("m"), 256)), name="x"), Builder()
    parts = [encoding.split(matrix.stored[top:end]) for top, end in pairwise(cuts)]
    with b.active():
        y = b.apply(kind(encoding), x, *(b.constant(each) for part in parts for each in part))
    options = Options(backends=(backend,), strict=True, threads=3)
    with _fenced_allocations(at_end=True):
        program = compile_module(Module(b.graph([x], [y]), ("y",)), options).program
        for count in (1, 19):
            rows = fenced((count, 256), F32, at_end=True)
            rows[...] = noise(count, 256)
            seen = rounded(rows, encoding.layout.block) if kind is BlockMatMul else rows
            assert_close(*program.run({"x": rows}), (seen @ weights.T).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_are_computed_in_float32(dtype, backend):
    weights, x = noise(ROWS, 50).astype(dtype), noise(9, 50, seed=1)
    y, rows = compiled(Matrix(weights), backend)(x, [3])
    assert_close(y, x @ weights.astype(np.float32).T + np.arange(ROWS, dtype=np.float32))
    assert_close(rows, weights[[3]].astype(np.float32))


@pytest.mark.parametrize(
    ("bits", "block", "points"), [(4, 32, False), (4, 16, True), (8, 128, True)]
)
def test_matmul_nbits_rounds_its_input_as_onnx_runtime_does(bits, block, points, backend):
    random, blocks = np.random.default_rng(0), 384 // block
    tensors = {
        "x": "float32[b, m, 384]",
        "B": random.integers(0, 256, (ROWS, blocks, block * bits // 8), np.uint8),
        "scales": noise(ROWS, blocks),
        "zeros": random.integers(0, 256, (ROWS, -(-blocks * bits // 8)), np.uint8),
    }
    attributes = f"K=384, N={ROWS}, bits={bits}, block_size={block}, accuracy_level=4"
    text = f"y = microsoft.MatMulNBits(x, B, scales, {'zeros, ' * points}{attributes})"
    assert kernels(text, **tensors) == ["round_blocks", "block_gemm"]
    source, x = model(text, **tensors), noise(2, 5, 384)
    (expected,) = run_onnxruntime(source, {"x": x})
    assert_close(plait.load(source, backends=[backend], strict=True)(x), expected)
