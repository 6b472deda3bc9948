"""Composites are found in the forms that exporters write, and nowhere else."""

import re

import pytest

from tests.models import noise
from tests.passes.harness import body, op_names

X = "float32[n, 4, 4]"
GELU = "y = x * (Erf(x / 1.4142135623730951) + 1.0) * 0.5"
TANH_GELU = "y = 0.5 * x * (1.0 + Tanh(0.7978845608028654 * (x + 0.044715 * Pow(x, 3.0))))"
MOMENTS = "m = ReduceMean(x, [-1]); d = x - m; v = ReduceMean(Pow(d, 2.0), [-1]) + 0.25; "
NORM = MOMENTS + "y = d / Sqrt(v)"
KERAS_NORM = MOMENTS + "g = Reciprocal(Sqrt(v)) * S; y = x * g + (B - m * g)"
WEIGHTS = {"S": noise(4), "B": noise(4, seed=1)}
ATTENTION = "s = q @ Transpose(k, perm=[0, 2, 1]); w = Softmax(s * 0.5 + m); y = w @ v"
QKV = {"q": X, "k": X, "v": X, "m": "float32[n, 1, 4]", "keep": "bool[4, 4]"}


def changed(text, old, new):
    assert old in text
    return text.replace(old, new)


def in_float16(text):
    return re.sub(r"\d+\.\d+", r"array(\g<0>, 'float16')", text)


@pytest.mark.parametrize(
    "text",
    [
        GELU,
        "y = x * (0.5 * (Erf(x / 1.4142135) + 1.0))",
        "y = (0.5 * x) * (1.0 + Erf(x * 0.7071067811865476))",
        "y = x / 2.0 * (1.0 + Erf(x / Sqrt(2.0)))",
        "y = 0.5 * x * (1.0 - Erf(Neg(x) * 0.7071067811865476))",
    ],
)
def test_gelu(text):
    assert body(text, x=X) == ["%0: float32[n, 4, 4] = Gelu(x)", "return %0"]


@pytest.mark.parametrize(
    "text",
    [
        TANH_GELU,
        "y = 0.5 * (x * (1.0 + Tanh(0.7978845608 * (x + 0.044715 * (x * (x * x))))))",
        "y = 0.5 * x * (1.0 + Tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))",
        "y = x * 0.5 * (1.0 + Tanh(0.79788456 * x * (1.0 + 0.044715 * x * x)))",
    ],
)
def test_tanh_gelu(text):
    assert body(text, x=X) == ["%0: float32[n, 4, 4] = Gelu<tanh=True>(x)", "return %0"]


@pytest.mark.parametrize(
    "text",
    [
        changed(GELU, "1.4142135623730951", "1.4142"),
        changed(GELU, "1.0", "1.001"),
        changed(GELU, "0.5", "0.51"),
        changed(GELU, "0.5", "[[[[0.5]]]]"),
        changed(GELU, "y = x", "y = Abs(x)"),
        changed(GELU, "Erf(x", "Erf(Cast(Cast(x, to=FLOAT16), to=FLOAT)"),
        "y1 = Erf(x / 1.4142135); y = x * (y1 + 1.0) * 0.5",
        "y = 0.5 * x * (1.0 - Erf(x * 0.7071067811865476))",
        changed(TANH_GELU, "0.044715", "0.0447"),
        changed(TANH_GELU, "3.0", "5.0"),
    ],
)
def test_not_gelu(text):
    assert "Gelu" not in op_names(text, x=X)


@pytest.mark.parametrize(
    "text",
    [
        NORM + " * S + B",
        MOMENTS + "y = d * Reciprocal(Sqrt(v)) * S + B",
        MOMENTS + "y = d * Pow(v, -0.5) * S + B",
        KERAS_NORM,
        changed(KERAS_NORM, "B - m * g", "Neg(m) * g + B"),
        changed(KERAS_NORM, "ReduceMean(x, [-1])", "GlobalAveragePool(x)"),
        "y = LayerNormalization(x, S, B, epsilon=0.25)",
    ],
)
def test_layer_norm(text):
    assert body(text, x=X, **WEIGHTS) == [
        "%0: float32[n, 4, 4] = LayerNorm<axes=(2,), epsilon=0.25>(x)",
        "%1: float32[n, 4, 4] = Mul(%0, const float32[4])",
        "%2: float32[n, 4, 4] = Add(%1, const float32[4])",
        "return %2",
    ]


def test_keras_layer_norm_without_weights():
    text = MOMENTS + "g = Reciprocal(Sqrt(v)); y = x * g + Neg(m) * g"
    assert op_names(text, x=X) == ["LayerNorm"]


def test_rms_norm():
    assert body("y = x * (1.0 / Sqrt(ReduceMean(x * x, [1]) + 0.25))", x=X) == [
        "%0: float32[n, 4, 4] = LayerNorm<axes=(1,), epsilon=0.25, centred=False>(x)",
        "return %0",
    ]


@pytest.mark.parametrize(
    "text",
    [
        changed(NORM, "2.0", "4.0"),
        changed(NORM, "0.25", "Abs(S)"),
        changed(NORM, "0.25", "[[[[0.25]]]]"),
        changed(NORM, "2.0), [-1]", "2.0), [-1], keepdims=0").replace("x", "Gather(x, 0)"),
        changed(NORM, "y = d", "y = x"),
        changed(NORM, "Sqrt(v)", "Sqrt(Cast(Cast(v, to=FLOAT16), to=FLOAT))"),
        MOMENTS + "y = d * Pow(v, 0.5)",
        MOMENTS + "y1 = Sqrt(v); y = d / y1",
        changed(KERAS_NORM, "B - m * g", "B + m * g"),
        changed(KERAS_NORM, "B - m * g", "B - m * (Reciprocal(Sqrt(v)) * B)"),
        changed(KERAS_NORM, "x, [-1]", "x, [1]"),
        KERAS_NORM + "; y1 = Abs(g)",
    ],
)
def test_not_a_norm(text):
    assert "LayerNorm" not in op_names(text, x=X, **WEIGHTS)


@pytest.mark.parametrize("text", [changed(NORM, "x, [-1]", "x, [1]"), NORM + "; y1 = Abs(d)"])
def test_a_mean_on_other_axes_or_with_other_readers_stays_outside(text):
    lines = body(text, x=X)
    assert "ReduceMean" in lines[0]
    assert lines[2].endswith("centred=False>(%1)")


@pytest.mark.parametrize(
    ("weights", "fused"),
    [
        ("Softmax(s)", "<scale=1.0>(q, k, v)"),
        ("Softmax(m + s / 4.0)", "<scale=0.25>(q, k, v, m)"),
        ("Softmax((q * 0.5) @ (Transpose(k, perm=[0, 2, 1]) * 0.5))", "<scale=0.25>(q, k, v)"),
        ("Softmax(q @ Transpose(k / 2.0, perm=[0, 2, 1]) + m)", "<scale=0.5>(q, k, v, m)"),
        ("Softmax(Where(keep, s, -9.0) + m)", "<scale=1.0, fill=-9.0>(q, k, v, keep, m)"),
        ("Where(IsNaN(Softmax(s)), 0.0, Softmax(s))", "<scale=1.0, zero_nan=True>(q, k, v)"),
    ],
)
def test_attention(weights, fused):
    text = f"s = q @ Transpose(k, perm=[0, 2, 1]); y = {weights} @ v"
    assert body(text, **QKV) == [f"%0: float32[n, 4, 4] = Attention{fused}", "return %0"]


@pytest.mark.parametrize(
    "text",
    [
        changed(ATTENTION, "+ m", "+ m, axis=1"),
        changed(ATTENTION, "+ m", "+ Unsqueeze(m, [0])"),
        changed(ATTENTION, "0.5", "inf"),
        changed(ATTENTION, "0.5", "nan"),
        changed(ATTENTION, "0.5", "0.0"),
        changed(ATTENTION, "* 0.5", "/ 0.0"),
        changed(ATTENTION, "0.5", "[0.5, 1.0, 2.0, 3.0]"),
        changed(ATTENTION, "s * 0.5 + m", "(s + m) * 0.5"),
        changed(ATTENTION, "w @ v", "v @ w"),
        changed(ATTENTION, "w @", "Where(IsNaN(w), 1.0, w) @"),
        changed(ATTENTION, "w @", "Cast(Cast(w, to=FLOAT16), to=FLOAT) @"),
        changed(ATTENTION, "w", "y1"),
        ATTENTION + " + s",
    ],
)
def test_not_attention(text):
    assert "Attention" not in op_names(text, **QKV)


@pytest.mark.parametrize(("text", "composite"), [(NORM, "LayerNorm"), (ATTENTION, "Attention")])
def test_they_are_found_in_float16(text, composite):
    inputs = dict.fromkeys("qkvm" if text is ATTENTION else "x", "float16[n, 4, 4]")
    assert composite in op_names(in_float16(text), **inputs)
