"""Products of bytes give the same integers on every target, with or without a dot product."""

import re
from dataclasses import replace

import numpy as np
import pytest

import plait
from plait.backends import cpu
from plait.backends.cpu.target import host_targets
from plait.compiler.pipeline import compile_module
from plait.ir import I32, Module, TensorType, Value
from plait.ops import Builder
from plait.ops.integer import FixedMul
from plait.support.options import Options
from tests.backends.cpu.guards import load_guarded, run_guarded
from tests.backends.cpu.inspection import assembly, kernels, schedule
from tests.cases.quantisation import codes, scales
from tests.models import model, noise, run_onnxruntime

BEST = host_targets()[0]
MACHINES = {
    **{target.name: target for target in host_targets()},
    **({"no matrix unit": replace(BEST, has_matrix_unit=False)} if BEST.has_matrix_unit else {}),
    "no byte dot": replace(BEST, dots=tuple(dot for dot in BEST.dots if dot.element == "i16")),
    "no dots": replace(BEST, dots=()),
}


@pytest.fixture(params=MACHINES)
def machine(request, monkeypatch):
    monkeypatch.setattr(cpu, "chosen_target", lambda: MACHINES[request.param])


def assert_gives(expected, text, feeds, **tensors):
    declared = {name: f"{x.dtype}{list(x.shape)}" for name, x in feeds.items()}
    source = model(text, **(declared | tensors))
    loaded = load_guarded(source)
    for at_end in (True, False):
        found = run_guarded(loaded, feeds, at_end)["y"]
        np.testing.assert_array_equal(found, expected.astype(found.dtype), strict=True)


def centred(x, zero):
    return x.astype(np.int64) - zero


def convolved(x, w, strides=(1, 1), dilations=(1, 1), pads=(0, 0, 0, 0), group=1):
    x = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    spans = [(n - 1) * d + 1 for n, d in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    pairs = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *pair) for pair in pairs], 1)


@pytest.mark.parametrize(
    ("left", "right", "rows", "depth", "columns", "zeros"),
    [
        ("uint8", "int8", 13, 64, 64, ()),
        ("int8", "int8", 7, 1, 17, ()),
        ("int8", "uint8", 5, 31, 1, (1,)),
        ("uint8", "uint8", 25, 10, 33, (33,)),
        ("uint8", "int8", 8, 5002, 70, (70,)),
        ("int8", "int8", 8, 9000, 64, ()),
    ],
)
def test_matrix_products(machine, left, right, rows, depth, columns, zeros):
    x, w = codes(left, 2, rows, depth), codes(right, depth, columns)
    p, q = codes(left, 3)[0], codes(right, *zeros) if zeros else np.zeros((), right)
    expected = centred(x, p) @ centred(w, q)
    assert_gives(
        expected,
        "y = MatMulInteger(x, W, p, Q)",
        {"x": x, "p": np.asarray(p)},
        x=f"{left}[n, m, {depth}]",
        W=w,
        Q=q,
    )


@pytest.mark.parametrize(("x", "w"), [(np.uint8(255), np.int8(-128)), (np.int8(-128), np.uint8(0))])
def test_pairs_of_extreme_products_do_not_saturate(machine, x, w):
    a, b, zero = np.full((3, 40), x), np.full((40, 20), w), np.asarray(127, w.dtype)
    expected = centred(a, 0) @ centred(b, zero)
    assert_gives(expected, "y = MatMulInteger(x, W, None, Q)", {"x": a}, W=b, Q=zero)


def test_a_zero_point_for_each_row_and_a_matrix_for_each_batch():
    x, w, p = codes("uint8", 2, 5, 9), codes("int8", 2, 9, 7), codes("uint8", 2, 5, 1)
    expected = centred(x, p) @ centred(w, 0)
    assert_gives(expected, "y = MatMulInteger(x, W, p)", {"x": x, "p": p}, W=w)


CONVOLUTIONS = {
    "photograph": (3, (8, 3, 3, 3), {"strides": [2, 2], "pads": [0, 0, 1, 1]}),
    "dilated planes": (2, (5, 2, 2, 3), {"dilations": [1, 2]}),
    "padded": (10, (35, 10, 3, 3), {"pads": [1, 2, 1, 0]}),
    "grouped": (18, (6, 9, 1, 3), {"group": 2, "pads": [0, 1, 0, 1]}),
    "depthwise": (21, (21, 1, 3, 3), {"group": 21, "pads": [1, 1, 1, 1]}),
    "sparse depthwise": (8, (8, 1, 3, 2), {"group": 8, "dilations": [7, 2], "pads": [8, 3, 9, 0]}),
    "multiplied depthwise": (4, (8, 1, 3, 3), {"group": 4, "strides": [2, 1]}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(("left", "right"), [("int8", "int8"), ("uint8", "uint8")])
def test_convolutions(machine, name, left, right):
    channels, shape, attributes = CONVOLUTIONS[name]
    x, w, p = codes(left, 2, channels, 9, 11), codes(right, *shape), np.asarray(77, left)
    q = codes(right, shape[0]) if right == "uint8" else np.zeros(shape[0], right)
    expected = convolved(centred(x, p), centred(w, q[:, None, None, None]), **attributes)
    listed = ", ".join(f"{key}={value}" for key, value in attributes.items())
    # The zero point of one type is a constant, and that of the other is an input.
    feeds, zero = ({"x": x}, {"p": p}) if left == "int8" else ({"x": x, "p": p}, {})
    assert_gives(expected, f"y = ConvInteger(x, W, p, Q, {listed})", feeds, W=w, Q=q, **zero)


def test_a_fixed_point_product_rounds_ties_upwards(machine):
    edges = np.array([0, 1, -1, 3, -3, 2**30, -(2**30), 2**31 - 1, 1 - 2**31], I32)
    x, y = (
        np.append(grid.ravel(), codes("int32", 99 + i)[:99])
        for i, grid in enumerate(np.meshgrid(edges, edges))
    )
    b, inputs = Builder(), [Value(TensorType(I32, x.shape), name=name) for name in "xy"]
    module = Module(b.graph(inputs, [b.apply(FixedMul(), *inputs)]), ("z",))
    (found,) = compile_module(module, Options(strict=True)).program.run({"x": x, "y": y})
    assert found.tolist() == [
        (p * q + 2**30) // 2**31 for p, q in zip(x.tolist(), y.tolist(), strict=True)
    ]


BLOCK = """
a = DequantizeLinear(x, 0.05, Z)
c = Conv(a, DequantizeLinear(W, S, P, axis=0), DequantizeLinear(B, SB, axis=0), pads=[1, 1, 1, 1])
d = DequantizeLinear(QuantizeLinear(Clip(c, 0.0, 60.0), 0.25, Z), 0.25, Z)
m = QuantizeLinear(MaxPool(d, kernel_shape=[3, 3], pads=[1, 1, 1, 1]), 0.25, Z)
y1 = QuantizeLinear(Relu(DequantizeLinear(m, 0.25, Z) + a), 0.3, Z)
p = QuantizeLinear(AveragePool(a, kernel_shape=[2, 2]), 0.04, Z)
e = DequantizeLinear(p, 0.04, Z)
y2 = QuantizeLinear(Concat(e, Sigmoid(e), axis=1), 0.04, Z)
f = Flatten(DequantizeLinear(x, 0.05, Z))
y3 = QuantizeLinear(Gemm(f, DequantizeLinear(G, 0.002, O), transB=1), 0.5, Z)
"""


def block_tensors(dtype):
    return {
        "x": f"{dtype}[n, 20, 6, 7]",
        "Z": np.asarray(9, dtype),
        "W": codes("int8", 20, 20, 3, 3),
        "S": scales(20) / 4,
        "P": np.zeros(20, np.int8),
        "B": noise(20, dtype="int32") * 900,
        "SB": scales(20) / 4 * np.float32(0.05),
        "G": codes("int8", 5, 840),
        "O": np.int8(0),
    }


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_pairs_around_float_ops_agree_with_the_unfused_graph(machine, dtype):
    source, feeds = model(BLOCK, **block_tensors(dtype)), {"x": codes(dtype, 3, 20, 6, 7)}
    found = run_guarded(load_guarded(source), feeds, True).values()
    for result, expected in zip(found, run_onnxruntime(source, feeds), strict=True):
        steps = abs(centred(result, expected))
        assert len(np.unique(expected)) > 9
        assert steps.max() <= 1 and steps.mean() < 0.02


def test_pairs_around_float_ops_leave_no_floats_in_memory():
    steps = schedule(BLOCK, **block_tensors("uint8")).steps
    heavy = [step for step in steps if step.routine.kernel.__name__ != "elementwise"]
    assert len(heavy) == 4
    assert {x.dtype.name for step in heavy for x in step.operands[:2]} == {"uint8"}


def test_weights_alone_being_quantised_is_a_product_of_floats():
    text, w = "y = x @ DequantizeLinear(W, 0.5)", codes("int8", 8, 8)
    assert kernels(text, x="float32[2, 8]", W=w) == ["gemm"]
    x = noise(2, 8)
    found = plait.load(model(text, x="float32[2, 8]", W=w), strict=True)(x)
    np.testing.assert_allclose(found, x @ (w * 0.5), rtol=1e-5)


def test_scales_along_the_depth_are_not_taken_for_those_of_columns():
    x, w, s = codes("uint8", 3, 8), codes("int8", 8, 8), scales(8)
    text = "y = DequantizeLinear(x, 0.5) @ DequantizeLinear(W, S, axis=0)"
    found = plait.load(model(text, x="uint8[3, 8]", W=w, S=s), strict=True)(x)
    np.testing.assert_allclose(found, x * 0.5 @ (w * s[:, None].astype(float)), rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avx512", "vpdpbusd"), ("avx2", "vpdpbusd"), ("sse2", "pmaddwd"), ("neon", "sdot")],
)
def test_the_dot_product_is_used(monkeypatch, name, instruction):
    text = assembly(
        monkeypatch, name, "y = MatMulInteger(x, W)", x="uint8[m, 256]", W=codes("int8", 256, 64)
    )
    assert len(re.findall(instruction, text)) >= 12
