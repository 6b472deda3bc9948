"""Fourier transforms, against NumPy's."""

import numpy as np

from tests.cases.table import case


def joined(x):
    return x @ np.array([1, 1j])[: x.shape[-1]]


def parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


def frames(x, length, step):
    return np.lib.stride_tricks.sliding_window_view(joined(x), length, 1)[:, ::step]


for text, shape, opset, expect in (
    ("DFT(x, 7)", (2, 5, 3, 2), 17, lambda x: parts(np.fft.fft(joined(x), 7, 1))),
    ("DFT(x, 4, 0, inverse=1)", (5, 3, 2), 20, lambda x: parts(np.fft.ifft(joined(x), 4, 0))),
    ("DFT(x, 9, onesided=1)", (2, 9, 1), 20, lambda x: parts(np.fft.rfft(x[..., 0]))),
    (
        "DFT(x, 6, onesided=1, inverse=1)",
        (2, 4, 2),
        20,
        lambda x: parts(np.fft.irfft(joined(x), 6))[..., :1],
    ),
    (
        "DFT(x, 7, onesided=1, inverse=1)",
        (2, 4, 2),
        20,
        lambda x: parts(np.fft.irfft(joined(x), 7))[..., :1],
    ),
    (
        "STFT(x, 3, None, 5, onesided=0)",
        (2, 15, 2),
        17,
        lambda x: parts(np.fft.fft(frames(x, 5, 3))),
    ),
):
    case(f"y = {text}", x=shape, opset=opset, expect=expect, fixed="x")
case(
    "y = STFT(x, 5, W)",
    x=(2, 40, 1),
    W=(16,),
    expect=lambda x, w: parts(np.fft.rfft(frames(x, 16, 5).real * w)),
    fixed="x",
)
