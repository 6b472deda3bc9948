"""Rare operators and forms that `onnx.reference` gets wrong, and that are therefore lowered."""

import cv2
import numpy as np
import pytest
import torch

import plait
from tests.cases.quantisation import codes
from tests.models import assert_agree, model, noise, run_onnxruntime


def declared(**arrays):
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        ("Conv(x, w, group=2, auto_pad='SAME_LOWER', strides=[2])", "float32"),
        ("ConvTranspose(x, w, group=2, strides=[2], output_padding=[1])", "float32"),
        ("ConvInteger(x, w, Z, Z, group=2, dilations=[2])", "uint8"),
        ("QLinearConv(x, 0.5, Z, w, [0.25, 0.5, 1.0, 2.0], Z, 4.0, Z, group=2)", "uint8"),
    ],
)
def test_filters_whose_size_varies(call, dtype):
    tensors = {"x": f"{dtype}[1, 4, 9]", "w": f"{dtype}[4, 2, k]", "Z": np.uint8(4)}
    source = model(f"y = {call}", **tensors)
    loaded = plait.load(source, strict=True)
    for size in (2, 3, 2):
        feeds = {"x": noise(1, 4, 9, dtype=dtype), "w": noise(4, 2, size, dtype=dtype)}
        assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))


def test_gemm_of_integers_is_exact():
    x, w, c = np.array([[2**55 + 1, 3]]), np.array([[1, 2], [5, 7]]), np.array([1, 4])
    source = model("y = Gemm(x, W, C, alpha=3.0, beta=-2.0)", **declared(x=x), W=w, C=c)
    assert_agree([plait.load(source, backends=["reference"])(x)], [3 * x @ w - 2 * c])


@pytest.mark.parametrize(("dtype", "alpha"), [("int32", 0.5), ("uint32", -1.0)])
def test_gemm_of_integers_refuses_other_factors(dtype, alpha):
    with pytest.raises(plait.UnsupportedError, match=f"must be values of {dtype}"):
        plait.load(model(f"y = Gemm(x, x, alpha={alpha})", x=f"{dtype}[2, 2]"))


@pytest.mark.parametrize("result", ["float8_e4m3fn", "float8_e5m2", "int8"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2fnuz"])
def test_quantised_products_of_8_bit_floats(dtype, result, backend):
    # Eighths and powers of two, so that the product is exact and only its result is rounded.
    x, w = ((noise(*shape, dtype="int8") / 8).astype(dtype) for shape in [(3, 6), (6, 4)])
    rows, columns = np.float32([1, 2, 0.5]), np.float32([4, 1, 0.25, 2])
    zeros = {"P": np.zeros(3, dtype), "Q": np.zeros(4, dtype), "Z": np.zeros((), result)}
    text = "y = QLinearMatMul(x, R, P, W, C, Q, 0.25, Z)"
    source = model(text, **declared(x=x), W=w, R=rows, C=columns, **zeros)
    exact = (x.astype(float) * rows[:, None]) @ (w.astype(float) * columns) / 0.25
    expected = (np.rint(exact) if result == "int8" else exact).astype(result)
    assert_agree([plait.load(source, backends=[backend])(x)], [expected])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("ratio", "share"), [("0.75", 0.25), ("None", 0.5), ("0.0", 1)])
def test_dropout_in_training(dtype, ratio, share):
    x = noise(200, 100, dtype=dtype)
    source = model(f"y, y_mask = Dropout(x, {ratio}, True, seed=-3)", **declared(x=x))
    loaded = plait.load(source, strict=True)
    (y, mask), (_, later) = loaded(x), loaded(x)
    assert_agree([y], [x * mask / np.array(share, dtype)])
    assert mask.mean() == pytest.approx(share, abs=0.02)
    assert (mask & later).mean() == pytest.approx(share**2, abs=0.02)
    np.testing.assert_array_equal(plait.load(source)(x)[1], mask)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("shape", [(2, 0), (0, 3), (2, 3)])
def test_hardmax_of_an_axis_that_may_be_empty(shape, opset, backend):
    x, source = noise(*shape), model("y = Hardmax(x)", opset, x="float32[n, m]")
    expected = x == x.max(1, keepdims=True, initial=-np.inf)
    assert_agree([plait.load(source, backends=[backend])(x)], [expected.astype(np.float32)])


WINDOW = noise(4098, dtype="float64")


def stft(z, n, step, window=None, onesided=True):
    window = torch.ones(n, dtype=torch.float64) if window is None else torch.tensor(window)
    return torch.stft(z, n, step, n, window, False, onesided=onesided, return_complex=True).mT


@pytest.mark.filterwarnings("ignore:(?s).*MatMul on float64")
@pytest.mark.parametrize("shape", ["2, n, parts", "2, 4100, {}"])
@pytest.mark.parametrize(
    ("call", "parts", "transform"),
    [
        ("DFT(x)", 1, torch.fft.fft),
        ("DFT(x, None, 1, onesided=1)", 1, torch.fft.rfft),
        ("DFT(x, 4099, -2, inverse=1)", 2, lambda z: torch.fft.ifft(z, 4099)),
        ("DFT(x, 5, 0)", 2, lambda z: torch.fft.fft(z, 5, 0)),
        ("DFT(x, inverse=1, onesided=1)", 2, torch.fft.irfft),
        ("STFT(x, 2)", 1, lambda z: stft(z, 4100, 2)),
        ("STFT(x, 1, None, 4097, onesided=0)", 2, lambda z: stft(z, 4097, 1, onesided=False)),
        ("STFT(Squeeze(x, [2]), 2, W)", 1, lambda z: stft(z, 4098, 2, WINDOW)),
    ],
)
def test_long_transforms_and_those_of_any_length(call, parts, transform, shape):
    x = noise(2, 4100, parts, dtype="float64")
    source = model(f"y = {call}", x=f"float64[{shape.format(parts)}]", W=WINDOW)
    y = transform(torch.tensor(x[..., 0] if parts == 1 else x @ [1, 1j]))
    expected = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y[..., None]
    found = plait.load(source)(x)
    np.testing.assert_allclose(found, expected.numpy(), atol=1e-10, strict=True)


def test_a_transform_of_any_length_checks_each_signal():
    loaded = plait.load(model("y = DFT(x)", x="float32[1, n, parts]"), strict=True)
    assert_agree([loaded(np.ones((1, 2, 1), np.float32))], [np.float32([[[2, 0], [0, 0]]])])
    for shape, complaint in [((1, 0, 1), "at least 1"), ((1, 4, 3), "size 1 or 2")]:
        with pytest.raises(plait.InputError, match=complaint):
            loaded(noise(*shape))


# Powers of two and their sums, which an attribute holds exactly.
OPTIMISERS = {
    "Adagrad(decay_factor=0.25, epsilon=0.125, norm_coefficient=0.5)": (
        1,
        lambda xs: torch.optim.Adagrad(xs, 0.125, lr_decay=0.25, eps=0.125, weight_decay=0.5),
    ),
    "Adam(alpha=0.75, beta=0.875, epsilon=0.0, norm_coefficient=0.5)": (
        2,
        lambda xs: torch.optim.Adam(xs, 0.125, (0.75, 0.875), eps=0, weight_decay=0.5),
    ),
    "Momentum(alpha=0.75, beta=0.5, mode='standard', norm_coefficient=0.25)": (
        1,
        lambda xs: torch.optim.SGD(xs, 0.125, 0.75, dampening=0.5, weight_decay=0.25),
    ),
    "Momentum(alpha=0.75, beta=1.0, mode='nesterov', norm_coefficient=0.25)": (
        1,
        lambda xs: torch.optim.SGD(xs, 0.125, 0.75, weight_decay=0.25, nesterov=True),
    ),
}


def optimiser(call, tensors, results):
    inputs = {f"x{i}": x for i, x in enumerate(tensors)}
    outputs = ", ".join(f"y{i}" for i in range(results))
    call = call.replace("(", f"(0.125, t, {', '.join(inputs)}, ")
    source = model(f"{outputs} = {call}", t="int64[]", **declared(**inputs))
    source.graph.node[0].domain = domain = "ai.onnx.preview.training"
    source.opset_import.add(domain=domain, version=1)
    return plait.load(source, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("call", OPTIMISERS)
def test_optimisers_follow_pytorch(call, dtype):
    (kinds, make), xs = OPTIMISERS[call], [noise(3, 2, dtype=dtype), noise(5, dtype=dtype)]
    theirs = [torch.tensor(x) for x in xs]
    peer, state = make(theirs), [np.zeros_like(x) for x in xs * kinds]
    step = optimiser(call, [*xs, *xs, *state], 2 + len(state))
    for count in range(4):
        gradients = [noise(*x.shape, dtype=dtype, seed=count + 1) for x in xs]
        for x, gradient in zip(theirs, gradients, strict=True):
            x.grad = torch.tensor(gradient)
        peer.step()
        # PyTorch counts Adam's steps from 1, and the others' from 0.
        results = step(count + call.startswith("Adam"), *xs, *gradients, *state)
        xs, state = results[:2], results[2:]
        assert_agree(xs, [x.numpy() for x in theirs])


def test_what_only_onnx_s_adam_has():
    """No bias correction at step 0, epsilon outside the correction, and a decay afterwards."""
    x, g, v, h = tensors = [abs(noise(4, seed=seed)) for seed in range(4)]
    step = optimiser("Adam(epsilon=0.5, norm_coefficient_post=0.25)", tensors, 3)
    v, h = 0.9 * v + 0.1 * g, 0.999 * h + 0.001 * g * g
    for count, rate in [(0, 0.125), (1, 0.125 * 0.001**0.5 / 0.1)]:
        assert_agree(step(count, *tensors), [0.75 * (x - rate * v / (np.sqrt(h) + 0.5)), v, h])


def decoded(content, pixel_format):
    source = model(f"y = ImageDecoder(x, pixel_format='{pixel_format}')", x="uint8[n]")
    return plait.load(source, strict=True)(content)


@pytest.mark.parametrize(
    ("pixel_format", "flag"),
    [("RGB", cv2.IMREAD_COLOR_RGB), ("BGR", cv2.IMREAD_COLOR), ("Grayscale", cv2.IMREAD_GRAYSCALE)],
)
@pytest.mark.parametrize(
    ("suffix", "channels", "dtype"),
    [
        *[(suffix, 3, "uint8") for suffix in ("bmp", "jp2", "jpg", "png", "ppm", "tiff", "webp")],
        *[("png", 1, "uint8"), ("png", 4, "uint8"), ("png", 3, "uint16")],
        *[("png", 1, "uint16"), ("pgm", 1, "uint16")],
    ],
)
def test_images_are_decoded_as_by_opencv(suffix, channels, dtype, pixel_format, flag):
    # Colours that no conversion from YCbCr clips, so that a JPEG's luma is also its grey.
    pixels = (codes("uint8", 40, 33, channels) // 4 + 96).astype(dtype)
    content = cv2.imencode(f".{suffix}", pixels * 257 if dtype == "uint16" else pixels)[1]
    found, expected = decoded(content, pixel_format), np.atleast_3d(cv2.imdecode(content, flag))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    # Each library rounds the luma in its own way.
    assert abs(found.astype(int) - expected).max() <= (pixel_format == "Grayscale")


@pytest.mark.parametrize("length", [0, 5, 200])
def test_a_damaged_image_is_empty(length):
    content = cv2.imencode(".png", codes("uint8", 20, 20, 3))[1][:length]
    assert decoded(content, "RGB").shape == (0, 0, 3)


def test_an_image_of_floats_is_refused():
    with pytest.raises(plait.InputError, match=r"range of a TIFF image's .* is unknown"):
        decoded(cv2.imencode(".tiff", noise(4, 4))[1], "RGB")
