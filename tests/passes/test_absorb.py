"""Batch norm, and other constants per channel, move into the convolution before them."""

import numpy as np
import pytest

from tests.models import noise
from tests.passes.harness import body, op_names

TENSORS = {"x": "float32[n, 2, 4]", "W": noise(3, 2, 2), "B": noise(3), "C": noise(3, 1)}


@pytest.mark.parametrize("conv", ["Conv(x, W)", "Conv(x, W, B)", "Conv(x, W, B) * C * 2.0"])
def test_batch_norm_leaves_one_bias(conv):
    assert body(f"y = BatchNormalization({conv}, B, Sin(B), Cos(B), Exp(B))", **TENSORS) == [
        "%0: float32[n, 3, 3] = Conv<window=(2/1d1+(0, 0),)>(x, const float32[3, 2, 2])",
        "%1: float32[n, 3, 3] = Add(%0, const float32[3, 1])",
        "return %1",
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = Conv(x, W) * B", "Conv Mul"),  # B has the right size, along the wrong axis.
        ("y = (Conv(x, W) + B) * C", "Conv Add Mul"),
        ("y = Conv(x, W) + C + B", "Conv Add Add"),
        ("y = Conv(x, W) * [[[[2.0]]]]", "Conv Mul"),
        ("y = Conv(x, Slice(W, [0], [1])) * C", "Conv Mul"),
        ("y = Conv(x, W) * inf", "Conv Mul"),
        ("y = Conv(x, W) * [[1.0], [nan], [1.0]]", "Conv Mul"),
        ("y = Conv(x, W * 1e30) * 1e30", "Conv Mul"),
        ("y = Conv(x * 1e30, W * 1e-30) * 1e-30", "Mul Conv Mul"),
        ("y = (Conv(x, W) + 1e30) * 1e30", "Conv Add Mul"),
        ("y = Conv(x, W) + 3e38 + 3e38", "Conv Add Add"),
        ("y = Conv(x, W) + inf + C", "Conv Add Add"),
        ("y = Conv(x, W); y1 = y * C", "Conv Mul"),
        ("t = Conv(x, W); y = t * C + t", "Conv Mul Add"),
        ("y = Conv(x, W, B); y1 = y + C", "Conv Add Add"),
        ("y = Relu(Conv(x, W)) * C", "Conv Max Mul"),
        ("y = Cast(Cast(Conv(x, W), to=FLOAT16), to=FLOAT) * C", "Conv Cast Widen Mul"),
    ],
)
def test_what_must_stay_outside(before, after):
    assert op_names(before, **TENSORS) == after.split()


def test_float16_is_absorbed_as_float32_is():
    halves = {name: TENSORS[name].astype(np.float16) for name in "WC"}
    names = op_names("y = Conv(x, W) * C + C + C", x="float16[n, 2, 4]", **halves)
    assert " ".join(names) == "Widen Conv Add Cast"


def test_batch_norm_moves_into_a_transposed_convolution():
    text = "y = BatchNormalization(ConvTranspose(x, V, B, group=3), B, Sin(B), Cos(B), Exp(B))"
    names = op_names(text, x="float32[n, 6, 4]", V=noise(6, 1, 2), B=noise(3))
    assert names == ["ConvTranspose", "Add"]
