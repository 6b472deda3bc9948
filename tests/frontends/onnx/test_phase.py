"""The atan2 that PyTorch exports, on a spectrum and elsewhere."""

import numpy as np
import pytest
import torch

import plait
from tests.models import assert_agree, model, noise, run_onnxruntime

ATAN2 = """
    a = Atan(im / re)
    y = Where(Less(re, 0.0), Where(Greater(im, 0.0), a + 3.1415927, a - 3.1415927), a)
"""
PARTS = "    re = Gather(s, 0, axis=3); im = Gather(s, 1, axis=3)"


@pytest.mark.parametrize(
    ("transform", "window"),
    [("STFT(x, 5, W, 20)", {}), ("STFT(x, 5, W)", {"W": "float32[m]"})],
    ids=["with a basis", "by FFT"],
)
def test_a_spectrum_has_pytorchs_phase(transform, window):
    hann, x = torch.hann_window(20), noise(2, 200)
    x[1, :100] = 0
    text = f"    s = Transpose({transform}, perm=[0, 2, 1, 3])\n{PARTS}{ATAN2}"
    source = model(text, x="float32[n, t]", **{"W": hann.numpy()} | window)
    found = plait.load(source, strict=True)(x, *[hann.numpy()] * len(window))
    spectrum = torch.stft(torch.tensor(x), 20, 5, window=hann, center=False, return_complex=True)
    # Adding zero drops the signs that silence gets from the FFT's butterflies.
    expected = torch.atan2(spectrum.imag + 0, spectrum.real + 0).numpy()
    assert (expected[:, [0, -1]] > 3).sum() > 20
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_other_numbers_get_what_the_nodes_say():
    source = model(ATAN2, re="float32[n]", im="float32[n]")
    feeds = {"re": np.float32([-1, 0, -1, 2]), "im": np.float32([0, 0, 1, 0])}
    assert_agree(plait.load(source).run(feeds).values(), run_onnxruntime(source, feeds))
