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
    return plait.load(model(f"y = {name}(x)", opset=29, x="float32[n]"), strict=True)(x)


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


def test_sigmoid():
    x = between(-87, 3e38)
    assert worst(run("Sigmoid", x), 1 / (1 + np.exp(-x.astype(np.float64)))) < 4e-7
    assert run("Sigmoid", between(-3e38, -87)).max() < 2e-38
    np.testing.assert_array_equal(run("Sigmoid", SPECIAL), [np.nan, 1, 0, 0.5, 0.5, 1, 0])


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


@pytest.mark.parametrize(
    ("name", "low", "high", "bound"),
    [
        ("Log", 0, 3e38, 2e-7),
        ("Log1p", -0.9999999, 3e38, 2e-7),
        ("Expm1", -3e38, 88.72, 5e-7),
        ("Sin", -5e6, 5e6, 7e-8),
        ("Cos", -5e6, 5e6, 7e-8),
    ],
)
def test_unbounded(name, low, high, bound):
    exact = getattr(np, name.lower())
    # Every size of number, and then the neighbours of each function's zeros.
    zeros = np.concatenate([np.arange(1, 2**21, 37) * np.pi / 2, 1 + np.arange(1, 99) * 2.0**-23])
    x = np.concatenate([between(low, high)[::7], zeros[zeros < high].astype(np.float32)])
    assert worst(run(name, x), exact(x.astype(np.float64))) < bound
    edges = np.concatenate([SPECIAL, np.float32([1, -1, -2, 1e-45, 1e-39, 1e7, 2**100])])
    with np.errstate(all="ignore"):
        assert_same_edges(run(name, edges), exact(edges.astype(np.float64)), bound)


def assert_same_edges(found, exact, bound):
    expected = exact.astype(np.float32)
    np.testing.assert_allclose(found, expected, rtol=2 * bound)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_power():
    power = plait.load(model("y = Pow(a, b)", a="float32[n]", b="float32[n]"), strict=True)
    x = between(0, 3e38)[::17]
    x = x[x != 1]
    y = np.random.default_rng(0).uniform(-87, 88, x.size) / np.log(x.astype(np.float64))
    y = y.astype(np.float32)
    assert worst(power(x, y), x.astype(np.float64) ** y) < 7e-8
    x, y = (np.float32(grid.ravel()) for grid in np.mgrid[-8:9, :9])
    np.testing.assert_array_equal(power(x, y), x.astype(int) ** y.astype(int))


@pytest.mark.parametrize("exponent", ["b", 3.0, -1.0, 0.5, -0.5])
def test_the_edges_of_power(exponent):
    edges = np.concatenate([SPECIAL, np.float32([1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e-45])])
    source = model(f"y = Pow(a, {exponent})", a="float32[n, 1]", b="float32[n]")
    found = plait.load(source, strict=True)(edges[:, None], edges)
    exact = plait.load(source, backends=["reference"])(edges[:, None], edges)
    assert_same_edges(found, exact, 1e-7)
