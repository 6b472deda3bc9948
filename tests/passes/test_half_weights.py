"""The 16-bit weights of GEMMs stay 16-bit on the CPU backend, and no result changes."""

import tracemalloc

import numpy as np
import onnx
import pytest

import plait
from plait.backends.cpu import CpuBackend
from plait.backends.registry import start
from plait.compiler.pipeline import Compiler
from plait.frontends.onnx import import_model
from plait.ops.blocks import WideningMatMul
from plait.support.options import Options
from tests.backends.cpu.inspection import schedule
from tests.frontends.tflite.files import Graph, load, options
from tests.models import model, noise
from tests.ops.test_control_flow import parse

HALVES = ["float16", "bfloat16"]
SIDE = 96
GEMMS = {
    "y = MatMul(x, W)": 1,
    "y = Relu(Gemm(x, W, B, transB=1, alpha=0.5))": 1,
    "y = MatMul(MatMul(x, Transpose(W)), W)": 2,
    "y = MatMul(Gather(W, ArgMax(x, axis=1, keepdims=0)), Transpose(W))": 1,
    "y = MatMul(Cast(x, to=1), Cast(W, to=1))": 1,
    "y = MatMul(x, W * B)": 0,
    "y = MatMul(x, MatMul(W, W))": 0,
    "y = MatMul(W, Transpose(x))": 0,
}


def tensors(name):
    weights = {"W": noise(SIDE, SIDE).astype(name), "B": noise(SIDE).astype(name)}
    return weights | {"x": f"{name}[n, {SIDE}]"}


def optimised(source, backend="cpu"):
    settings = Options(threads=1)
    compiler = Compiler([start(backend, settings)], settings)
    return compiler.optimise(import_model(source).graph, compiler.policy)


def count(graph):
    return sum(isinstance(node.op, WideningMatMul) for node in graph.all_nodes())


def counted(monkeypatch, load, x):
    """How many GEMMs widen, given that the result is that of float32 weights."""
    graphs, prepare = [], CpuBackend.prepare
    monkeypatch.setattr(CpuBackend, "prepare", lambda s, g: graphs.append(g) or prepare(s, g))
    found = np.asarray(load()(x))
    monkeypatch.setattr(CpuBackend, "widens_weights", False)
    assert found.tobytes() == np.asarray(load()(x)).tobytes()
    assert len(graphs) == 2
    assert not count(graphs[1])
    return count(graphs[0])


@pytest.mark.parametrize("name", HALVES)
@pytest.mark.parametrize("text", GEMMS)
def test_results_are_the_same_bits(monkeypatch, text, name):
    source, x = model(text, **tensors(name)), noise(13, SIDE).astype(name)
    assert counted(monkeypatch, lambda: plait.load(source, cache_dir=False), x) == GEMMS[text]


@pytest.mark.parametrize("name", HALVES)
def test_pytorch(monkeypatch, name):
    import torch

    layers = torch.nn.Linear(SIDE, SIDE), torch.nn.GELU(), torch.nn.Linear(SIDE, 9, bias=False)
    module = torch.nn.Sequential(*layers).to(dtype := getattr(torch, name))
    program = torch.export.export(module, (torch.zeros(2, 5, SIDE, dtype=dtype),))
    x = noise(2, 5, SIDE).astype(name)
    assert counted(monkeypatch, lambda: plait.load(program, cache_dir=False), x) == 2


def test_tflite(monkeypatch):
    g = Graph()
    stored = g.constant(noise(9, SIDE).astype("float16"))
    inputs = [g.input((2, SIDE)), g.apply("DEQUANTIZE", [stored], shape=(9, SIDE)), None]
    content = g.output(g.apply("FULLY_CONNECTED", inputs, options("FullyConnected"))).content()
    assert counted(monkeypatch, lambda: load(content, cache_dir=False), noise(2, SIDE)) == 1


def test_weights_that_branches_read(monkeypatch):
    source = parse("""(float16[n, 96] x) => (float16[] y) {
        top = ReduceMax<keepdims = 0>(x)
        c = Cast<to = 9>(top)
        y = If(c) <
            then_branch = a () => (float16[] p) { p = MatMul(x, W) },
            else_branch = b () => (float16[] q) { q = Gemm<transB = 1>(x, W) }>
    }""")
    source.graph.initializer.append(onnx.numpy_helper.from_array(tensors("float16")["W"], "W"))
    x = noise(3, SIDE).astype("float16")
    assert counted(monkeypatch, lambda: plait.load(source, cache_dir=False), x) == 2


@pytest.mark.parametrize("name", HALVES)
def test_shared_weights_are_packed_once_in_16_bits(name):
    steps = schedule("y = MatMul(Relu(MatMul(x, W)), W)", **tensors(name)).steps
    (panels,) = {step.operands[2] for step in steps if step.routine.kernel.__name__ == "gemm"}
    assert panels.dtype.itemsize == 2


def test_other_backends_get_constants():
    graph = optimised(model("y = MatMul(x, W)", **tensors("float16")), "reference")
    (weights,) = [node.inputs[1] for node in graph.nodes if node.op.name == "MatMul"]
    assert weights.data.dtype == "float32"


def test_attention_is_still_found():
    text = "k = Transpose(MatMul(x, W)); y = MatMul(Softmax(MatMul(x, k)), MatMul(x, W))"
    graph = optimised(model(text, **tensors("float16")))
    assert count(graph) == 1
    assert "Attention" in [node.op.name for node in graph.nodes]


def test_no_float32_copy_is_made():
    weights = {f"W{i}": noise(512, 512).astype("float16") for i in range(8)}
    text = "y = " + "Gemm(" * 8 + "x" + "".join(f", {name}, transB=1)" for name in weights)
    source = model(text, x="float16[n, 512]", **weights)
    optimised(source)  # Imports what it needs.
    tracemalloc.start()
    optimised(source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.3 * sum(each.nbytes for each in weights.values())
