"""Folding and simplification, as before and after."""

import numpy as np
import pytest

from plait.frontends.onnx import import_model
from tests.models import model, noise
from tests.passes.harness import body, op_names, optimise

X = "float32[n, 2, 3]"


def test_constants_fold():
    assert body("y = x @ Transpose(Sigmoid(W) * 2.0)", x=X, W=noise(50, 3)) == [
        "%0: float32[n, 2, 50] = MatMul(x, const float32[3, 50])",
        "return %0",
    ]


def test_shape_arithmetic_folds_into_the_reshape():
    text = "y = Reshape(x, Concat(Unsqueeze(Gather(Shape(x), 0) * 2, [0]), [-1], axis=0))"
    assert body(text, x=X) == ["%0: float32[2*n, 3] = Reshape<shape=(2*n, 3)>(x)", "return %0"]


def test_a_product_keeps_the_leading_axes_that_were_merged_for_it():
    text = "y = Reshape(Gemm(Reshape(x, [-1, 3]), W, B), [-1, 2, 5])"
    tensors = {"x": X, "W": noise(3, 5), "B": noise(5)}
    assert op_names(text, **tensors) == ["MatMul", "Add"]
    merged = ["Reshape", "MatMul", "Add", "Reshape"]
    assert op_names(text.replace("2, 5", "5, 2"), **tensors) == merged
    assert op_names(text, **tensors | {"x": "float32[1, 2, 3]", "B": noise(2, 5)}) == merged
    assert op_names(text, **tensors | {"x": "float32[1, 2, 3]", "B": noise(2, 1)}) == merged


def test_a_bias_that_widens_one_column_keeps_the_reshape():
    tensors = {"x": "float32[4, 3]", "W": noise(3, 1), "B": noise(5)}
    assert op_names("y = Reshape(x @ W + B, [4, 5, 1])", **tensors) == ["MatMul", "Add", "Reshape"]


def test_a_composite_of_constant_halves_is_rounded_once():
    halves = np.array([-12, 0.3], np.float16)
    (folded,) = optimise(import_model(model("y = Sigmoid(H)", H=halves)).graph).outputs
    assert folded.data.tolist() == np.float16(1 / (1 + np.exp(-np.float64(halves)))).tolist()


def test_dead_code_goes():
    assert body("dead = Exp(x); y = Abs(x)", x=X) == ["%0: float32[n, 2, 3] = Abs(x)", "return %0"]


def test_subexpressions_that_become_equal_merge():
    assert body("y = Exp(x * 1.0) - Exp(Identity(x))", x=X) == [
        "%0: float32[n, 2, 3] = Exp(x)",
        "%1: float32[n, 2, 3] = Sub(%0, %0)",
        "return %1",
    ]


def test_a_key_is_transposed_without_merging_its_axes():
    text = "y = Reshape(Transpose(Reshape(x, [-1, 4, 5]), perm=[0, 2, 1]), [-1, 2, 5, 4])"
    assert body(text, x="float32[n, 2, 4, 5]") == [
        "%0: float32[n, 2, 5, 4] = Transpose<order=(0, 1, 3, 2)>(x)",
        "return %0",
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Expand(x, [1, 3])", ""),
        ("Concat(x, axis=0)", ""),
        ("Pad(x, [0, 0, 0, 0, 0, 0])", ""),
        ("Slice(x, [0], [9223372036854775807])", ""),
        ("1.0 * x / [1.0]", ""),
        ("Or(And(IsNaN(x), True), False)", "IsNaN"),
        ("Cast(Cast(x, to=DOUBLE), to=FLOAT)", ""),
        ("Cast(Cast(IsNaN(x), to=INT64), to=FLOAT)", "IsNaN Cast"),
        ("Pow(x, 2.0)", "Mul"),
        ("Pow(x, 2)", "Mul"),
        ("Reshape(Flatten(x), [-1])", "Reshape"),
        ("Transpose(Transpose(x, perm=[1, 2, 0]), perm=[2, 0, 1])", ""),
        ("Transpose(Transpose(x, perm=[1, 2, 0]), perm=[1, 0, 2])", "Transpose"),
        ("Gather(x, -1)", "Slice Reshape"),
        ("Conv(Pad(x, [0, 0, 1, 0, 0, 2]), [[[1.0], [2.0]]])", "Conv"),
    ],
)
def test_needless_work_goes(before, after):
    assert op_names(f"y = {before}", x=X) == after.split()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x + 0.0", "Add"),  # It turns -0 into 0.
        ("x * 0.0", "Mul"),  # It turns infinity into NaN.
        ("1.0 / x", "Div"),
        ("x * 1.0000001", "Mul"),
        ("x * [[[[1.0]]]]", "Mul"),
        ("Or(And(IsNaN(x), False), True)", "IsNaN And Or"),
        ("Expand(x, [1, 1, 1, 1])", "Expand"),
        ("Pad(x, [0, 0, 1, 0, 0, -1])", "Pad Slice"),
        ("Slice(x, [-1], [-9], [2], [-1])", "Slice"),
        ("Slice(x, [0], [512])", "Slice"),
        ("Cast(Cast(x, to=FLOAT16), to=FLOAT)", "Cast Widen"),
        ("Cast(Cast(x, to=INT64), to=FLOAT)", "Cast Cast"),
        ("Cast(Cast(Cast(x, to=INT64), to=DOUBLE), to=INT64)", "Cast Cast Cast"),
        ("Pow(x, 4.0)", "Pow"),
        ("Pow(x, [[[[2.0]]]])", "Pow"),
        ("Flatten(Transpose(Reshape(x, [0, 3, 2])))", "Reshape Transpose Reshape"),
        ("Gather(x, [0, 1], axis=1)", "Gather"),
        ("Conv(Pad(x, [0, 0, 1, 0, 0, 2], 1.0), [[[1.0], [2.0]]])", "Pad Conv"),
        ("Conv(Pad(x, [1, 0, 1, 0, 0, 2]), [[[1.0], [2.0]]])", "Pad Conv"),
        ("ConstantOfShape([1000, 1000])", "Expand"),
    ],
)
def test_needed_work_stays(before, after):
    assert op_names(f"y = {before}", x=X) == after.split()


def test_constants_that_differ_only_in_sign_or_type_stay_apart():
    text = "y = x / 0.0; y1 = x / -0.0; y2 = Cast(x, to=INT32) + Z"
    assert op_names(text, x=X, Z=np.int32(0)) == ["Div", "Div", "Cast", "Add"]
