"""The stated error bounds, against float64 on every 251st float32."""

import math

import numpy as np
import pytest

import plait
from tests.models import model

pytestmark = pytest.mark.usefixtures("target")

EVERYWHERE = np.arange(0, 2**32, 251, dtype=np.int64).astype(np.uint32).view(np.float32)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 3e38, -3e38], np.float32)
TINY = np.finfo(np.float32).tiny


def between(low, high):
    x = EVERYWHERE[np.isfinite(EVERYWHERE)]
    return x[(x >= low) & (x <= high) & (np.abs(x) > TINY)]


def run(name, x):
    return plait.load(model(f"y = {name}(x)", x="float32[n]"), strict=True)(x)


def worst(found, exact):
    return np.abs(found / exact - 1).max()


def test_exp():
    x = between(-87.3, 88.72)
    assert worst(run("Exp", x), np.exp(x.astype(np.float64))) < 3e-7
    x = between(-110, -87.4)
    exact = np.exp(x.astype(np.float64))
    assert (np.abs(run("Exp", x) - exact) <= 3e-7 * exact + 2.0**-149).all()
    np.testing.assert_array_equal(run("Exp", SPECIAL), [np.nan, np.inf, 0, 1, 1, np.inf, 0])
    assert run("Exp", [88.73]) == np.inf


def test_the_exp_inside_softmax():
    x = between(-87, -17)
    softmax = plait.load(model("y = Softmax(x)", x="float32[n, 2]"), strict=True)
    weights = softmax(np.stack([x, np.zeros_like(x)], axis=1))
    assert worst(weights[:, 0], np.exp(x.astype(np.float64))) < 3.5e-7  # With the sum's rounding.
    assert softmax([[-88.0, 0.0], [-np.inf, 0.0]]).tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(("name", "exact"), [("Erf", np.vectorize(math.erf)), ("Tanh", np.tanh)])
def test_saturating(name, exact):
    x = np.concatenate([between(1e-3, 12), between(-3e38, 3e38)[::50]])
    assert worst(run(name, x), exact(x.astype(np.float64))) < 5e-7
    special = run(name, SPECIAL)
    np.testing.assert_array_equal(special, [np.nan, 1, -1, 0, 0, 1, -1])
    assert np.signbit(special[3:5]).tolist() == [False, True]
    assert (run(name, between(10, 3e38)) == 1).all()
