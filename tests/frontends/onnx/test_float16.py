"""float16 and bfloat16 models keep float32 between their operators."""

import warnings

import numpy as np
import onnx
import pytest

import plait
from tests.models import model, noise, run_onnxruntime
from tests.ops.test_control_flow import parse

HALVES = ["float16", "bfloat16"]
# Its squares pass float16's range, and need more bits than either half has.
LARGE = np.array([[600, -3, 0.5, 1020]])


def assert_rounded_once(found, exact, name):
    expected = np.asarray(exact, "float64").astype(name)
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.astype("float64"), expected.astype("float64"))


@pytest.mark.parametrize("name", HALVES)
def test_only_the_result_is_rounded(name, backend):
    x = noise(5, 37).astype(name)
    source = model("y = (x * x + x) - x * x", x=f"{name}[n, 37]")
    wide = x.astype("float32")
    found = plait.load(source, backends=[backend], strict=True)(x)
    assert_rounded_once(found, (wide * wide + wide) - wide * wide, name)


@pytest.mark.filterwarnings("ignore:these nodes run on")
@pytest.mark.parametrize("backends", [["cpu"], ["reference"], ["onnxruntime"], ["openvino"]])
def test_a_spelt_out_norm_does_not_overflow(backends):
    text = "d = x - ReduceMean(x, [-1]); y = d / Sqrt(ReduceMean(d * d, [-1]) + E)"
    source = model(text, x="float16[n, 4]", E=np.float16(1e-3))
    found = plait.load(source, backends=backends)(LARGE.astype("float16"))
    np.testing.assert_allclose(found, (LARGE - LARGE.mean()) / LARGE.std(), rtol=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "y = Sqrt(Transpose(x * x))",
        "y = Sqrt(Cast(x * x, to=FLOAT16))",
        "y = Sqrt(CastLike(x * x, x))",
        "y = Sqrt(Cast(x * x, to=FLOAT))",
        "y = Sqrt(Cast(Cast(x * x, to=FLOAT), to=FLOAT16))",
        "y = x * x; y1 = Sqrt(y)",
        "w = Cast(x, to=FLOAT); y = Sqrt(Cast(Cast(w * w, to=FLOAT16), to=FLOAT))",
        "y = Sqrt(x * (C * C))",
        "y = Sqrt(Det(Reshape(Slice(x * x, [0], [1], [1]), [1, 1, 1])))",
        "y = Sqrt(microsoft.FastGelu(x * x))",
    ],
)
def test_it_rounds_where_onnxruntime_does(text):
    source = model(text, x="float16[n, 4]", C=np.float16(300))
    feeds = {"x": np.abs(LARGE).astype("float16")}
    with warnings.catch_warnings(action="ignore"):
        found = plait.load(source).run(feeds).values()
    for result, expected in zip(found, run_onnxruntime(source, feeds), strict=True):
        np.testing.assert_allclose(result, expected, rtol=2e-3, strict=True)


@pytest.mark.parametrize("name", HALVES)
def test_an_explicit_cast_rounds(name, backend):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))
    x, half = noise(37), noise(37).astype(name)
    source = model(f"y = Cast(x, to={code}) - h", x="float32[n]", h=f"{name}[n]")
    assert not plait.load(source, backends=[backend], strict=True)(x, half).any()


@pytest.mark.parametrize(
    "body",
    [
        """s = Mul(x, x) c = Equal(n, n)
           r = If(c) <then_branch = a () => (float16[] p) { p = Neg(s) },
                      else_branch = b () => (float16[] p) { p = Identity(x) }>
           t = Neg(r) y = Sqrt(t)""",
        """s = Mul(x, x)
           r = Loop(n, , s) <body = g (int64 i, bool c, float16[1,4] v) => (bool d, float16[1,4] w)
               { d = Identity(c) w = Neg(v) }>
           y = Sqrt(r)""",
        """s = Mul(x, x)
           r = Scan(s) <num_scan_inputs = 1, body = g (float16[4] v) => (float16[4] w)
               { w = Abs(v) }>
           y = Sqrt(r)""",
        # The axis is an input, so the rest is imported at the call.
        """s = Mul(x, x) one = Constant<value = int64[1] {2}>() axes = Sub(n, one)
           r = ReduceMax(s, axes) y = Sqrt(r)""",
    ],
)
def test_float32_crosses_subgraphs_and_parts_that_are_imported_late(body):
    source = parse(f"(float16[1,4] x, int64 n) => (float16[] y) {{ {body} }}")
    found = plait.load(source)(LARGE.astype("float16"), 2)
    assert_rounded_once(found, np.abs(LARGE), "float16")


def test_float32_crosses_functions():
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (float16[1,4] x) => (float16[1,4] y) { s = own.Square(x) y = Sqrt(s) }
        <domain: "own", opset_import: ["": 21]> Square (a) => (b) { b = Mul(a, a) }""")
    assert_rounded_once(plait.load(source)(LARGE.astype("float16")), np.abs(LARGE), "float16")


def test_a_loop_of_no_iterations_stacks_halves():
    source = parse("""(float16[4] x, int64 n) => (float16[] y) {
        y = Loop(n, "") <body = g (int64 i, bool c) => (bool d, float16[4] w)
            { d = Identity(c) w = Neg(x) }> }""")
    found = plait.load(source)(np.ones(4, "float16"), 0)
    assert (found.dtype, found.shape) == (np.float16, (0, 4))


def test_a_network_in_float16_follows_its_float32_twin(backend):
    text = """
    a = MaxPool(Relu(Conv(x, W, B, pads=[1, 1, 1, 1])), kernel_shape=[2, 2])
    y = Softmax(LayerNormalization(Gelu(Flatten(a) @ M), G))
    """
    shapes = {"W": (4, 3, 3, 3), "B": (4,), "M": (64, 9), "G": (9,)}
    weights = {name: noise(*shape, dtype="float16") for name, shape in shapes.items()}
    wide = {name: each.astype(np.float32) for name, each in weights.items()}
    x = noise(2, 3, 5, 5, dtype="float16")
    source = model(text, x="float16[n, 3, 5, 5]", **weights)
    found = plait.load(source, backends=[backend], strict=True)(x)
    twin = model(text, x="float32[n, 3, 5, 5]", **wide)
    (expected,) = run_onnxruntime(twin, {"x": x.astype(np.float32)})
    np.testing.assert_allclose(found, expected.astype(np.float16), rtol=4e-3, strict=True)
