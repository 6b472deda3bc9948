"""What is particular to the OpenVINO delegate: its settings, warm-up, fusions and limits."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import plait
from plait.backends.delegates.openvino import network
from plait.support.resources import allowed_threads
from tests.backends.delegates.agreement import agrees, agrees_on, load
from tests.models import assert_agree, model, noise

NAME = "openvino"
PRODUCT = model("y = x @ W", x="float32[n, 64]", W=noise(64, 64) / 8)


@pytest.fixture
def compilations(monkeypatch):
    """OpenVINO's compiled models, as they are made."""
    made, compiled = [], network.compiled

    def recording(*arguments):
        made.append(compiled(*arguments))
        return made[-1]

    monkeypatch.setattr(network, "compiled", recording)
    return made


def kernels(compilation):
    """The facts of each kernel that OpenVINO ends up with."""
    keys = "layerType", "runtimePrecision"
    nodes = compilation.get_runtime_model().get_ops()
    return [tuple(node.get_rt_info()[key].astype(str) for key in keys) for node in nodes]


def arithmetic(compilation):
    kinds = Counter(kind for kind, _ in kernels(compilation))
    moves = "Input", "Output", "Const", "Reorder", "Reshape", "Transpose"
    return {kind: count for kind, count in kinds.items() if kind not in moves}


def test_it_computes_in_float32(compilations):
    agrees([NAME], PRODUCT, {"x": noise(9, 64)})
    assert compilations[0].get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"
    assert ("FullyConnected", "f32") in kernels(compilations[0])


@pytest.mark.parametrize("threads", [1, 2])
def test_it_keeps_to_plaits_threads_and_pins_none(compilations, threads):
    if threads > allowed_threads():
        pytest.skip("OpenVINO takes no more threads than there are cores")
    load(NAME, PRODUCT, threads=threads)
    assert compilations[0].get_property("INFERENCE_NUM_THREADS") == threads
    assert not compilations[0].get_property("ENABLE_CPU_PINNING")


def test_usage_reporting_is_off(tmp_path):
    """A stand-in hides the real package, so nothing is sent even if this fails."""
    (tmp_path / "openvino_telemetry.py").write_text("import os; os._exit(3)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    del environment["OPENVINO_TELEMETRY_OPTOUT"]

    def status(code):
        return subprocess.run([sys.executable, "-c", code], env=environment).returncode

    through_plait = """if True:
        import os
        from plait.backends.registry import start
        from plait.support.options import Options
        start("openvino", Options())
        assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
    """
    assert (status("import openvino"), status(through_plait)) == (3, 0)


def test_a_warm_up_compiles_for_its_shapes_and_changes_no_result(compilations):
    loaded, feeds = load(NAME, PRODUCT), [{"x": noise(n, 64)} for n in (5, 7)]
    before = [loaded.run(each)["y"] for each in feeds]
    loaded.warmup(feeds[0])
    general, special = (each.input(0).get_partial_shape() for each in compilations)
    assert general.is_dynamic and list(special.to_shape()) == [5, 64]
    assert_agree([loaded.run(each)["y"] for each in feeds], before)


def test_a_call_that_timed_out_at_new_sizes_spoils_no_later_one():
    steps = "".join(f"t{i + 1}_ = Tanh(t{i}_ @ x)\n" for i in range(20))
    loaded = load(NAME, model(f"t0_ = Neg(x)\n{steps}y = Neg(t20_)", x="float32[n, n]"), threads=1)
    x, large = noise(8, 8) / 4, noise(900, 900)
    before = loaded(x)
    with pytest.raises(plait.DeadlineError):
        loaded.run({"x": large}, timeout=0.05)
    np.testing.assert_array_equal(loaded(x), before)


@pytest.mark.parametrize("batch", ["1", "n"])
@pytest.mark.parametrize(
    "form", ["Relu({})", "Relu({} + Conv(x, V))", "LeakyRelu({})", "Sigmoid({})"]
)
def test_it_fuses_an_activation_into_a_convolution(compilations, form, batch):
    weights = {"W": noise(16, 16, 3, 3) / 12, "V": noise(16, 16, 3, 3, seed=1) / 12, "B": noise(16)}
    text = "y = " + form.format("Conv(x, W, B)")
    source = model(text, x=f"float32[{batch}, 16, 8, 8]", **weights)
    agrees([NAME], source, {"x": noise(1, 16, 8, 8)})
    assert arithmetic(compilations[0]) == {"Convolution": text.count("Conv")}


def test_it_fuses_a_norm_that_was_spelled_out(compilations):
    text = """
        d = x - ReduceMean(x, [-1])
        y = d / Sqrt(ReduceMean(Pow(d, 2.0), [-1]) + 1e-5) * S + B
    """
    source = model(text, x="float32[2, 8, 64]", S=noise(64), B=noise(64, seed=1))
    agrees([NAME], source, {"x": noise(2, 8, 64)})
    found = arithmetic(compilations[0])
    assert found["MVN"] == 1 and "Reduce" not in found


def test_it_fuses_attention(compilations):
    text = "y = Softmax(q @ Transpose(k, perm=[0, 1, 3, 2]) * 0.125) @ v"
    feeds = {name: noise(1, 4, 32, 64, seed=i) for i, name in enumerate("qkv")}
    agrees([NAME], model(text, **dict.fromkeys(feeds, "float32[1, 4, 32, 64]")), feeds)
    assert not arithmetic(compilations[0]).keys() & {"MatMul", "Softmax"}


@pytest.mark.parametrize("zero", [0, 128])
@pytest.mark.parametrize("form", ["{}", "Relu({})"])
def test_it_convolves_in_bytes_between_quantisation_pairs(compilations, form, zero):
    """The sums are multiples of 1/64 and the last scale is 23/64, so no rounding is a tie."""
    text = f"""
        a = DequantizeLinear(QuantizeLinear(x, 0.25, Z), 0.25, Z)
        c = {form.format("Conv(a, DequantizeLinear(W, S, axis=0))")}
        y = DequantizeLinear(QuantizeLinear(c, 0.359375, Z), 0.359375, Z)
    """
    weights = {"W": noise(16, 16, 3, 3, dtype="int8"), "S": np.full(16, 1 / 16, "f4")}
    source = model(text, x="float32[1, 16, 8, 8]", Z=np.uint8(zero), **weights)
    agrees([NAME], source, {"x": noise(1, 16, 8, 8)})
    precision = dict(kernels(compilations[0]))["Convolution"]
    assert precision in (["f32"] if network._bytes_saturate() else ["u8", "i8"])


def test_products_of_bytes_do_not_saturate_without_vnni():
    code = """if True:
        from tests.backends.delegates.test_openvino import NAME, load, model, np
        text = "y = Conv(DequantizeLinear(QuantizeLinear(x, 1.0), 1.0), DequantizeLinear(W, 2.0))"
        source = model(text, x="float32[1, 16, 3, 3]", W=np.full((16, 16, 3, 3), 127, "i1"))
        y = load(NAME, source)(np.full((1, 16, 3, 3), 255, "f4"))
        assert (y == 144 * 255 * 127 * 2).all(), y
    """
    settings = {"ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)


@pytest.mark.parametrize("zero", [0, 9])
def test_a_tie_goes_to_even_before_the_zero_point_is_added(zero):
    text = "y = DequantizeLinear(QuantizeLinear(x, 1.0, Z), 1.0, Z)"
    agrees_on([NAME], text, x=np.arange(40, dtype="f4") / 2, Z=np.uint8(zero))


@pytest.mark.parametrize(
    ("text", "x", "reason"),
    [
        ("y = x + x", "float64[3]", "float64 in another type"),
        ("y = x + x", "int8[3]", "Add is not exact on int8"),
        ("y = x + 20000000", "int64[3]", "integers beyond 16,777,216"),
        ("y = Cast(x, to=INT32)", "float32[3]", "Cast from float32 to int32"),
    ],
)
def test_what_it_would_get_wrong_is_refused_with_the_reason(text, x, reason):
    with pytest.raises(plait.UnsupportedError, match=reason):
        load(NAME, model(text, x=x))


def test_a_call_with_large_integers_leaves_it_and_says_so():
    source, large = model("y = x * x", x="int64[1]"), np.array([2**20 + 1])
    loaded = plait.load(source, backends=[NAME])
    with pytest.warns(UserWarning, match="may exceed 16,777,216 leave openvino") as warned:
        assert loaded(large) == loaded(-large) == large**2
    assert [each.filename for each in warned] == [__file__]
    strict = load(NAME, source)
    assert strict(np.array([4095])) == 4095**2
    with pytest.raises(plait.BackendError, match="strict is set"):
        strict(large)


def test_the_greatest_of_very_large_floats_is_exact():
    top = np.finfo(np.float32).max
    x = np.float32([[top, 1], [-top, -top], [np.inf, 1], [-np.inf, -np.inf], [np.inf, np.inf]])
    agrees_on([NAME], "y = ReduceMax(x, [1])\ny1 = ReduceMin(x, [1])", x=x)
