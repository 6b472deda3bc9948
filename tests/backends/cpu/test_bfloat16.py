"""`precision="bf16"` rounds the operands of products with weights, and nothing else."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import plait
from plait.backends import cpu
from plait.backends.cpu.target import host_targets
from tests.backends.cpu.guards import assert_close, load_guarded, run_guarded
from tests.backends.cpu.inspection import assembly, kernels, schedule
from tests.backends.cpu.xeon import host_or_emulated
from tests.cases.quantisation import codes
from tests.models import model, noise, run_onnxruntime

BEST = host_targets()[0]
in_vectors = pytest.mark.usefixtures("_in_vectors")


@pytest.fixture
def _in_vectors(monkeypatch):
    """The matrix unit has tests of its own."""
    with host_or_emulated(lambda host: host.dot("bfloat")) as target:
        monkeypatch.setattr(cpu, "chosen_target", lambda: replace(target, has_matrix_unit=False))
        yield


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@in_vectors
@pytest.mark.parametrize(
    ("text", "x", "w"),
    [
        ("x @ W", (2, 13, 64), (64, 64)),
        ("x @ W", (7, 3), (3, 5)),
        ("Conv(x, W)", (7, 1, 2), (5, 1, 1)),
        ("x @ W", (9, 2049), (2049, 70)),
        ("x @ W", (9, 4100), (4100, 64)),
        ("Transpose(x) @ W", (33, 5), (33, 17)),
        ("Conv(x, W, pads=[3, 3, 3, 3], strides=[2, 2])", (2, 3, 12, 13), (20, 3, 7, 7)),
        ("Conv(Relu(x), W, pads=[1, 1, 1, 1], group=2)", (1, 18, 5, 6), (6, 9, 3, 3)),
    ],
)
def test_operands_are_rounded_and_sums_are_not(text, x, w):
    x, w, declared = noise(*x), noise(*w), f"float32{list(x)}"
    loaded = load_guarded(model(f"y = {text}", x=declared, W=w), precision="bf16")
    (expected,) = run_onnxruntime(model(f"y = {text}", x=declared, W=rounded(w)), {"x": rounded(x)})
    for at_end in (True, False):
        assert_close(run_guarded(loaded, {"x": x}, at_end)["y"], expected)


@in_vectors
@pytest.mark.parametrize(("channels", "filters"), [(32, 64), (50, 37), (256, 200)])
def test_winograd_is_exact_where_nothing_is_rounded(channels, filters):
    """Small multiples of a half survive the transforms."""
    text, declared = "y = Conv(x, W, pads=[1, 0, 1, 2]) + r", f"float32[n, {channels}, h, w]"
    w = noise(filters, channels, 3, 3, dtype="int8").astype(np.float32) / 2
    tensors = {"x": declared, "r": f"float32[n, {filters}, h, w]", "W": w}
    assert "winograd" in kernels(text, precision="bf16", **tensors)
    loaded = load_guarded(source := model(text, **tensors), precision="bf16")
    for n, *space in (0, 4, 4), (1, 1, 1), (1, 7, 7), (3, 12, 17):
        x = noise(n, channels, *space, dtype="int8").astype(np.float32)
        feeds = {"x": x, "r": noise(n, filters, *space)}
        for at_end in (True, False):
            found = run_guarded(loaded, feeds, at_end)["y"]
            np.testing.assert_array_equal(found, *run_onnxruntime(source, feeds))


@in_vectors
def test_winograd_keeps_nan_to_the_windows_that_hold_it():
    x, text = noise(1, 32, 9, 9), "y = Conv(x, W, pads=[1, 1, 1, 1])"
    x[0, 3, 4, 7] = np.nan
    source = model(text, x="float32[1, 32, 9, 9]", W=noise(32, 32, 3, 3))
    (expected,) = run_onnxruntime(source, {"x": x})
    found = plait.load(source, precision="bf16")(x)
    np.testing.assert_allclose(found, expected, atol=0.02 * np.nanmax(expected))


@in_vectors
def test_nan_and_infinity_stay_in_their_rows():
    x, w = noise(4, 3), abs(noise(3, 2))
    x[1, 0], x[2, 2] = np.nan, np.inf
    found = plait.load(model("y = x @ W", x="float32[4, 3]", W=w), precision="bf16")(x)
    assert_close(found, (rounded(x)[..., None] * rounded(w)).sum(1))


@in_vectors
def test_all_else_keeps_its_precision():
    text = """
    y1 = Softmax(LayerNormalization(x, G)) + ReduceMean(x)
    y2 = MatMulInteger(a, b)
    y3 = MatMulInteger(a, B)
    """
    tensors = {"x": "float32[3, 40]", "a": "uint8[3, 9]", "b": "uint8[9, 4]"}
    source = model(text, **tensors, G=noise(40), B=codes("int8", 9, 4))
    feeds = {"x": noise(3, 40), "a": codes("uint8", 3, 9), "b": codes("uint8", 9, 4)}
    np.testing.assert_equal(*(plait.load(source, precision=p).run(feeds) for p in ("bf16", "f32")))


@in_vectors
@pytest.mark.parametrize(
    "text",
    [
        "a = Exp(x); y1 = a @ W; y = a + Neg(x)",
        "y = Sin(Unsqueeze(x * 1000.0, [2]) @ F)",
        "y = DFT(Unsqueeze(x, [2]))",
        "y = STFT(Unsqueeze(x, [2]), 4, None, 8)",
    ],
    ids=["a sum beside a product", "angles", "DFT", "STFT"],
)
def test_what_is_no_layer_of_weights_is_not_rounded(text):
    source = model(text, x="float32[3, 16]", W=noise(16, 16), F=noise(1, 8))
    feeds = {"x": noise(3, 16)}
    np.testing.assert_equal(
        *(plait.load(source, precision=p, strict=True).run(feeds)["y"] for p in ("bf16", "f32"))
    )


@in_vectors
def test_a_residual_network_keeps_only_halves_in_memory():
    text = "a = Relu(x @ W); b = Relu(Relu(a @ W) @ W + a); y = b @ W"
    w, x = noise(32, 32) / 6, noise(5, 32)
    steps = schedule(text, "bf16", x="float32[n, 32]", W=w).steps
    assert [step.operands[0].dtype.itemsize for step in steps] == [2, 2, 2, 2, 4]
    source = model(text, x="float32[n, 32]", W=w)
    found, expected = (plait.load(source, precision=p)(x) for p in ("bf16", "f32"))
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 2e-2


def test_the_instruction_is_used(monkeypatch):
    tensors = {"x": "float32[m, 256]", "W": noise(256, 64)}
    text = assembly(monkeypatch, "avx512", "y = x @ W", precision="bf16", **tensors)
    assert text.count("vdpbf16ps") >= 24 and "vcvtneps2bf16" in text


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_a_cpu_without_the_instructions_says_so_once_and_runs_f32(monkeypatch, precision):
    monkeypatch.setattr(cpu, "chosen_target", lambda: replace(BEST, dots=()))
    x, w = noise(3, 8), noise(8, 8)
    with pytest.warns(match=f"'cpu' cannot compute in {precision}, and will run in f32") as seen:
        found = plait.load(model("y = x @ W @ W", x="float32[n, 8]", W=w), precision=precision)(x)
    assert len(seen) == 1
    assert_close(found, x @ w @ w)
