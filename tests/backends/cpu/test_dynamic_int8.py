"""`precision="int8"`, against the float product in NumPy."""

import numpy as np
import pytest

import plait
from plait.backends.cpu import generate
from plait.backends.cpu.lowering import byte_pairs
from tests.backends.cpu.guards import load_guarded, run_guarded
from tests.backends.cpu.inspection import kernels
from tests.backends.cpu.variants import RUNNABLE, compiling_for
from tests.models import model, noise

PRODUCT = "y = MatMul(x, W)"
WITH_KERNELS = [name for name in RUNNABLE if name not in ("sse2", "neon")]


def load(w):
    source = model(PRODUCT, x=f"float32[b, n, {len(w)}]", W=w)
    return load_guarded(source, precision="int8", cache_dir=False)


def errors(found, expected):
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("variant", WITH_KERNELS)
@pytest.mark.parametrize(
    ("depth", "columns"), [(128, 64), pytest.param(67, 71, marks=pytest.mark.long)]
)
def test_each_row_and_channel_has_its_own_scale(variant, depth, columns):
    sizes = np.logspace(-20, 20, 14, dtype=np.float32).reshape(2, 7, 1)
    gains = np.logspace(-3, 3, columns, dtype=np.float32)
    x, w = noise(2, 7, depth), noise(depth, columns, seed=1)
    with compiling_for(variant):
        loaded = load(w * gains)
    for at_end in (True, False):
        found = run_guarded(loaded, {"x": x * sizes}, at_end)["y"]
        assert 1e-3 < errors(found / sizes / gains, x @ w).max() < 0.02
    np.testing.assert_array_equal(loaded((x * sizes)[1:, 3:4]), found[1:, 3:4])


@pytest.fixture
def best():
    with compiling_for(WITH_KERNELS[-1]):
        yield


def test_odd_rows_stay_in_their_rows(best):
    x, w = noise(1, 6, 70), noise(70, 64, seed=1)
    x[0, 0], x[0, 1], x[0, 2, 69], x[0, 3, 5], w[:, 9] = 0, -3, np.nan, np.inf, 0
    (found,) = load(w)(x)
    assert not found[0].any() and not found[[1, 4, 5], 9].any() and np.isnan(found[2:4]).all()
    assert errors(found[[1, 4, 5]], x[0, [1, 4, 5]] @ w).max() < 0.02


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_shared_weights_are_held_once(best, monkeypatch, dtype):
    held, saving = [], generate.while_saving
    monkeypatch.setattr(generate, "while_saving", lambda *x: held.extend(x[0]) or saving(*x))
    x, w = noise(2, 3, 128).astype(dtype), (noise(128, 128, seed=1) / 8).astype(dtype)
    source = model("y = MatMul(MatMul(MatMul(x, W), W), W)", x=f"{dtype}[b, n, 128]", W=w)
    found = plait.load(source, precision="int8", cache_dir=False)(x)
    assert w.size <= sum(each.nbytes for each in held) < 1.5 * w.size
    assert errors(found.astype(float), x.astype(float) @ w @ w @ w).max() < 0.04


def test_its_weights_need_no_excess(best, monkeypatch):
    tables, table = [], byte_pairs._table
    monkeypatch.setattr(byte_pairs, "_table", lambda *x: tables.append(x[-1]) or table(*x))
    load(np.abs(noise(256, 64)))
    assert not any(map(len, tables))


@pytest.mark.parametrize(
    ("text", "x", "w"),
    [
        (PRODUCT, "float32[n, 128]", noise(128, 2)),
        (PRODUCT, "float32[n, 8]", noise(8, 128)),
        (PRODUCT, "float32[n, 64]", np.where(np.eye(64), np.inf, noise(64, 64))),
        ("y = Conv(x, W)", "float32[n, 64, 5, 5]", noise(64, 64, 1, 1)),
        ("y = DFT(x)", "float32[n, 256, 1]", noise(1)),
    ],
)
def test_what_would_not_gain_stays_in_float(best, text, x, w):
    assert kernels(text, precision="int8", x=x, W=w) == kernels(text, x=x, W=w)


@pytest.mark.skipif("sse2" not in RUNNABLE, reason="this is no x86")
def test_a_cpu_without_such_instructions_warns():
    x, w = noise(1, 2, 64), noise(64, 64)
    with compiling_for("sse2"), pytest.warns(match="cannot compute in int8"):
        assert errors(load(w)(x), x @ w).max() < 1e-6
    with pytest.raises(plait.InputError, match="only for generating text"):
        plait.load(model(PRODUCT, x="float32[n, 64]", W=w), precision="int4")
