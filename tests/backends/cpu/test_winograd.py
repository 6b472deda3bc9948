"""Winograd's method: where it is chosen, at awkward sizes, and on values that it would spread."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import plait
from plait.backends.cpu.target import TARGETS
from plait.tools.bench.agreement import relative_error
from tests.backends.cpu.guards import check, grid
from tests.backends.cpu.inspection import schedule
from tests.models import model, noise

PADDED = "y = Conv(x, W, pads=[1, 1, 1, 1])"


@pytest.fixture(params=[2, 4])
def side(request, target, monkeypatch):
    monkeypatch.setattr(
        "plait.backends.cpu.lowering.matmul_conv.patch_side", lambda *_: request.param
    )


def chosen(shape, weights, text=PADDED):
    steps = schedule(text, x=f"float32{list(shape)}", W=weights).steps
    return dict(steps[-2].routine.settings).get("side")


@pytest.mark.parametrize(("channels", "filters"), [(8, 1), (17, 16), (40, 70), (300, 130)])
def test_any_size(side, channels, filters):
    check(
        "y = Relu(Conv(x, W, B, pads=[1, 0, 1, 2]) + Neg(r))",
        [*grid(n=[1], h=[1, 4, 7], w=[1, 6, 8]), *grid(n=[0, 3], h=[21], w=[19])],
        x=f"float32[n, {channels}, h, w]",
        r=f"float32[n, {filters}, h, w]",
        W=noise(filters, channels, 3, 3),
        B=noise(filters),
    )


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 3e38])
def test_special_values_stay_in_the_windows_that_hold_them(side, special):
    x, weights = noise(1, 8, 13, 10), noise(19, 8, 3, 3) / 9
    x[0, 3, [0, 5, 12], [0, 7, 4]] = special
    source = model(PADDED, x="float32[1, 8, 13, 10]", W=weights)
    found, expected = (plait.load(source, backends=[name])(x) for name in ("cpu", "reference"))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fill", [-9999, 1e6, 1e20, -3e38])
@pytest.mark.parametrize("channels", [8, 70])
def test_missing_data_changes_nothing_outside_its_windows(side, fill, channels):
    weights = noise(19, channels, 3, 3) / np.float32(3 * channels**0.5)
    loaded = plait.load(model(PADDED, x=f"float32[1, {channels}, h, w]", W=weights))
    for extent in (9, 10, 11, 12):
        x = noise(1, channels, extent, extent) + 1
        clean, pixels = loaded(x), np.arange(extent**2).reshape(extent, extent)
        lone = [(channels - 1, pixels == pixel) for pixel in pixels.flat]
        scattered = [(0, noise(extent, extent, seed=seed) > 1.2) for seed in range(9)]
        coasts = [(slice(None), pixels % extent > edge) for edge in range(2, 8)]
        for channel, is_missing in lone + scattered + coasts:
            marked = x.copy()
            marked[0, channel][..., is_missing] = fill
            is_touched = sliding_window_view(np.pad(is_missing, 1), (3, 3)).any(axis=(2, 3))
            assert abs(loaded(marked) - clean)[..., ~is_touched].max() < 1e-4


@pytest.mark.parametrize("fill", [-999, -9999])
def test_many_channels_do_not_hide_an_outlier(side, fill):
    weights = noise(16, 1280, 3, 3) / np.float32(3 * 1280**0.5)
    loaded = plait.load(model(PADDED, x="float32[1, 1280, 8, 8]", W=weights))
    x = noise(1, 1280, 8, 8) / 10 + 1
    clean = loaded(x)
    x[0, 3, 1, 1] = fill
    change = abs(loaded(x) - clean)
    change[..., :3, :3] = 0
    assert change.max() < 1e-4


def test_an_outlier_leaves_zeros_as_they_are(side):
    x = np.zeros((1, 8, 8, 8), "f4")
    x[0, 0, 0, 0] = 1e6
    found = plait.load(model(PADDED, x="float32[1, 8, 8, 8]", W=noise(16, 8, 3, 3)))(x)
    assert found[..., :2, :2].all() and np.count_nonzero(found) == 16 * 4


def test_error_bound(side):
    x, weights = np.maximum(noise(1, 256, 16, 16), 0), noise(32, 256, 3, 3)
    exact = model(PADDED, x="float64[1, 256, 16, 16]", W=weights.astype("f8"))
    found = plait.load(model(PADDED, x="float32[1, 256, 16, 16]", W=weights))(x)
    assert relative_error(found, plait.load(exact, backends=["reference"])(x).astype("f4")) < 3e-6


@pytest.mark.parametrize(
    ("name", "sides"), [("avx512", [4, 2, None, None]), ("avx2", [4, 4, 2, None])]
)
def test_the_patch_follows_the_image(name, sides, monkeypatch):
    """Narrower vectors take longer to multiply, which hides the fetching of larger filters."""
    monkeypatch.setattr("plait.backends.cpu.chosen_target", lambda: TARGETS[name])
    layers = (64, 56), (256, 14), (512, 7), (3, 224)
    assert [chosen((1, c, n, n), noise(64, c, 3, 3)) for c, n in layers] == sides


def test_whole_numbers_are_summed_exactly():
    weights = noise(64, 64, 3, 3, dtype="int8").astype("f4")
    assert chosen((1, 64, 56, 56), weights) is None


def test_an_average_keeps_its_zeros_and_its_sign():
    x = noise(1, 64, 32, 32)
    x[..., 10:] = 0
    source = model(
        "y = Sqrt(Conv(x * x, W))", x="float32[1, 64, 32, 32]", W=abs(noise(64, 64, 3, 3))
    )
    found = plait.load(source)(x)
    assert (found[..., :10] > 0).all() and not found[..., 10:].any()
