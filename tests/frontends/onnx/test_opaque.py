"""All that is left to `onnx.reference`, against something independent of it."""

import hashlib
import re
from itertools import product

import numpy as np
import onnx
import pytest
import torch

import plait
from plait.frontends.onnx import opaque, ort_fallback
from tests.models import assert_agree, model, noise, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore:these nodes run on the slow reference backend")

# Elements and bytes of a block, and the `digest` of what llama.cpp's Python package, gguf 0.19.0,
# decodes from the `payload`.
GGUF = {
    "q4_0": (32, 18, "485ade8c84b563cf"),
    "q4_1": (32, 20, "f7985f627f66d8fe"),
    "q5_0": (32, 22, "d5a59218d9893918"),
    "q5_1": (32, 24, "82b0be94f9e66d00"),
    "q8_0": (32, 34, "572a9abf8de378b3"),
    "iq4_nl": (32, 18, "f46d73852860de66"),
    "mxfp4": (32, 17, "596913fe12be8944"),
    "q2_k": (256, 84, "1033242e55588184"),
    "q3_k": (256, 110, "e0a24fcf1d463042"),
    "q4_k": (256, 144, "79f24243afbd85ad"),
    "q5_k": (256, 176, "68dfc7a13b03899b"),
    "q6_k": (256, 210, "ac7b778a30ec8387"),
    "iq2_xxs": (256, 66, "357a8ef6e1a7cbca"),
    "iq2_xs": (256, 74, "19adf716816e2b21"),
    "iq3_xxs": (256, 98, "4b2c57bc3567330f"),
    "iq1_s": (256, 50, "967b836a9f33156b"),
    "iq3_s": (256, 110, "c883ae68af99dc4f"),
    "iq2_s": (256, 82, "a91e615cab1ae3a5"),
    "iq4_xs": (256, 136, "3f90d2be836307ea"),
    "iq1_m": (256, 56, "322e858ea82f462c"),
    "tq1_0": (256, 54, "a19b35dbe667da35"),
    "tq2_0": (256, 66, "dfaf400c87d1e282"),
    "nvfp4": (64, 36, "b3e81a0649a99715"),
}


def bits(octets, width):
    """The numbers in each row of bytes, lowest bits first."""
    return (octets[..., None] >> np.arange(0, 8, width) & 2**width - 1).reshape(len(octets), -1)


# That package lacks these. Each is a scale, some bytes that are skipped, and then the codes.
PLAIN_GGUF = {
    "q8_1": (32, 36, "<f2", 4, lambda codes: codes.view(np.int8)),
    "q8_k": (256, 292, "<f4", 4, lambda codes: codes[:, :256].view(np.int8)),
    "q1_0": (128, 18, "<f2", 2, lambda codes: 2 * bits(codes, 1) - 1),
    "q2_0": (64, 18, "<f2", 2, lambda codes: bits(codes, 2) - 1),
}
# x and z are of the shape [2, 4, 2, 2].
ON_COMPLEX = [
    "Compress(x, [True, False, True], axis=1)",
    "Compress(x, [False, True, True])",
    "Concat(x, z, x, axis=-3)",
    "DepthToSpace(x, blocksize=2)",
    "DepthToSpace(Concat(x, z, axis=1), blocksize=2, mode='CRD')",
    "Expand(x, [3, 1, 1, 2, 1])",
    "Flatten(x, axis=-1)",
    "Flatten(x, axis=0)",
    "Gather(x, [[3, -1], [0, -3]], axis=1)",
    "Gather(x, 1, axis=-1)",
    "GatherElements(x, [[[[1, -1]], [[0, 2]]]], axis=1)",
    "GatherND(x, [[[3, -1]], [[0, 0]]], batch_dims=1)",
    "Pad(x, [1, 0, 2, 1], None, [-1, 1])",
    "Pad(x, [0, -1, 0, 0, 0, 1, 0, 0])",
    "Pad(x, [0, 3, 0, 1, 0, 1, 1, 0], mode='reflect')",
    "Reshape(x, [0, -1, 4])",
    "ReverseSequence(x, [3, 1], batch_axis=0, time_axis=1)",
    "ReverseSequence(x, [2, 1, 2, 2])",
    "ScatterElements(x, [[[[1, -1]]]], Slice(z, [0, 0, 0], [1, 1, 1]), axis=1)",
    "ScatterND(x, [[1], [-1]], z, reduction='add')",
    "ScatterND(x, [[1], [0]], z)",
    "Slice(x, [-1, 1], [-9, 9], [1, -1], [-2, 1])",
    "SpaceToDepth(x, blocksize=2)",
    "Split(x, [1, 3], axis=1)",
    "Split(Slice(x, [0], [3], [1]), axis=1, num_outputs=2)",
    "Squeeze(Unsqueeze(x, [-1, 0, 2]), [0, -1])",
    "Tile(x, [1, 2, 1, 3])",
    "Transpose(x)",
    "Transpose(x, perm=[1, 3, 0, 2])",
    "Trilu(x, -1, upper=0)",
    "Unsqueeze(x, [-2, 1])",
    "Where([True, False], x, z)",
    "Shape(x, start=1, end=-1)",
    "Size(x)",
]


def test_nothing_is_left_to_it_without_a_check():
    assert {"DequantizePacked", "Det", "MelWeightMatrix"} == opaque.CHECKED
    assert {call.partition("(")[0] for call in ON_COMPLEX} == opaque.CHECKED_ON_COMPLEX
    formats = re.findall(r"\| gguf:(\w+) \|", onnx.defs.get_schema("DequantizePacked").doc)
    assert set(formats) == {*GGUF, *PLAIN_GGUF}


@pytest.mark.parametrize("call", ["Resize(x, None, [1.0, 2.0])", "Unique(x)", "x + x"])
def test_an_unchecked_operator_on_complex_numbers_is_refused(call):
    with pytest.raises(plait.UnsupportedError, match="complex numbers have no lowering"):
        plait.load(model(f"y = {call}", x="complex64[2, 2]"))


def test_an_unchecked_operator_is_refused_though_it_is_implemented(monkeypatch):
    monkeypatch.setattr(opaque, "CHECKED", opaque.CHECKED - {"Det"})
    monkeypatch.setattr(ort_fallback, "has_kernel", lambda node: False)
    with pytest.raises(plait.UnsupportedError, match="unsupported operators: Det"):
        plait.load(model("y = Det(x)", x="float32[2, 2]"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (2, 3, 3, 3), (0, 2, 2)])
def test_determinants(shape, dtype):
    x = noise(*shape, dtype=dtype)
    expected = torch.linalg.det(torch.tensor(x).double()).numpy().astype(dtype)
    assert_agree([plait.load(model("y = Det(x)", x=f"{dtype}{list(shape)}"))(x)], [expected])


@pytest.mark.parametrize("result", ["FLOAT", "DOUBLE"])
def test_mel_filters(result):
    integers, floats = dict.fromkeys("mnr", "int64[]"), dict.fromkeys("lh", "float32[]")
    text = f"y = MelWeightMatrix(m, n, r, l, h, output_datatype={result})"
    loaded = plait.load(source := model(text, **integers, **floats))
    for sizes in product([8, 80], [16, 400, 513], [16000, 44100]):
        for edges in [(0, 7600), (20, 3800), (133.3, 6855.5)]:
            feeds = dict(zip("mnrlh", map(np.array, [*sizes, *np.float32(edges)]), strict=True))
            assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))


def payload(name, size):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(512 * size), np.uint8)


def digest(y):
    """It does not tell NaNs apart, or zeros."""
    plain = np.where(np.isnan(y), np.float32(np.nan), y + np.float32(0))
    return hashlib.sha256(plain.astype("<f4").tobytes()).hexdigest()[:16]


def dequantised(name, elements, size):
    text = f"y = DequantizePacked(x, format='gguf:{name}', shape=[512, {elements}])"
    return plait.load(model(text, 29, x="uint8[n]"))(payload(name, size))


@pytest.mark.parametrize("name", GGUF)
@np.errstate(all="ignore")
def test_packed_formats(name):
    elements, size, expected = GGUF[name]
    assert digest(dequantised(name, elements, size)) == expected


@pytest.mark.parametrize("name", PLAIN_GGUF)
@np.errstate(all="ignore")
def test_packed_formats_with_one_scale(name):
    elements, size, scale_type, start, decode = PLAIN_GGUF[name]
    blocks = payload(name, size).reshape(-1, size)
    scales = blocks[:, : np.dtype(scale_type).itemsize].view(scale_type).astype(np.float32)
    expected = scales * decode(blocks[:, start:]).astype(np.float32)
    np.testing.assert_array_equal(dequantised(name, elements, size), expected, strict=True)


@pytest.mark.parametrize("call", ON_COMPLEX)
def test_complex_numbers_move_as_their_parts_do(call):
    def source(dtype):
        results = "y, y1" if call.startswith("Split") else "y"
        return model(f"{results} = {call}", **dict.fromkeys("xz", f"{dtype}[2, 4, 2, 2]"))

    real, imaginary = (
        {"x": noise(2, 4, 2, 2, seed=i), "z": noise(2, 4, 2, 2, seed=i + 1)} for i in (0, 2)
    )
    found = plait.load(source("complex64")).run({k: real[k] + 1j * imaginary[k] for k in real})
    parts = (run_onnxruntime(source("float32"), feeds) for feeds in (real, imaginary))
    for y, a, b in zip(found.values(), *parts, strict=True):
        assert_agree([y], [a + 1j * b if a.dtype.kind == "f" else a])
