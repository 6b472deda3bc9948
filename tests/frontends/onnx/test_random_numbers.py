"""Random operators, judged by their distributions."""

import numpy as np
import pytest

import plait
from tests.models import model

N = 100_000


def load(text, backend="cpu", **tensors):
    return plait.load(model(text, **tensors), backends=[backend], strict=True)


@pytest.mark.parametrize("source", [f"RandomNormal(shape=[{N}], ", "RandomNormalLike(x, "])
def test_normal(source, backend):
    y = load(f"y = {source}mean=3.0, scale=2.0, seed=1.0)", backend, x="float32[n]")(np.ones(N))
    assert (y.dtype, y.shape) == (np.float32, (N,))
    np.testing.assert_allclose(np.quantile(y, [0.1587, 0.5, 0.8413]), [1, 3, 5], atol=0.05)


@pytest.mark.parametrize("source", [f"RandomUniform(shape=[{N}], ", "RandomUniformLike(x, "])
def test_uniform(source):
    text = f"y = {source}dtype=DOUBLE, low=-1.0, high=3.0, seed=1.0)"
    y = load(text, x="int64[n]")(np.ones(N, int))
    assert y.dtype == np.float64
    np.testing.assert_allclose(np.quantile(y, [0, 0.25, 1]), [-1, 0, 3], atol=0.03)


def test_multinomial():
    loaded = load(f"y = Multinomial(x, sample_size={N}, seed=2.0)", x="float32[n, 4]")
    with np.errstate(divide="ignore"):
        y = loaded(np.log([[1, 0, 3, 0], [2, 2, 2, 4]]))
    shares = [np.bincount(row, minlength=4) / N for row in y]
    np.testing.assert_allclose(shares, [[0.25, 0, 0.75, 0], [0.2, 0.2, 0.2, 0.4]], atol=0.01)
    assert shares[0][1] == shares[0][3] == 0


def test_draws_are_never_merged_or_folded_and_a_seed_repeats_them():
    text = "y1 = RandomNormal(shape=[3]); y2 = RandomNormal(shape=[3]); "
    text += "y3 = RandomNormal(shape=[3], seed=5.0)"
    loaded = load(text)
    first, second, again = loaded(), loaded(), load(text)()
    assert len({y.tobytes() for y in first + second}) == 6
    np.testing.assert_array_equal(again[2], first[2])
