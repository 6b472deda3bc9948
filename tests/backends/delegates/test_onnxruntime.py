"""What is particular to the ONNX Runtime delegate: its kernels, errors, settings and fusions."""

import numpy as np
import onnx
import pytest

import plait
from plait.support import real_onnxruntime
from tests.backends.delegates.agreement import compiled, load
from tests.models import model, noise

NAME = "onnxruntime"


def test_it_keeps_to_plaits_threads_and_lets_them_sleep_after_a_call():
    session = compiled(NAME, model("y = Neg(x)", x="float32[n]"), threads=3)._session
    assert session.session_options.intra_op_num_threads == 3
    assert session.session_options.get_session_config_entry("session.force_spinning_stop") == "1"


def test_a_type_without_a_kernel_is_refused_before_compiling():
    with pytest.raises(plait.UnsupportedError, match="no kernel for Conv on float64"):
        load(NAME, model("y = Conv(x, W)", x="float64[1, 1, 3]", W=np.ones((1, 1, 2))))


def test_its_own_failure_is_a_quiet_backend_error(capfd):
    loaded = load(NAME, model("y = AveragePool(x, kernel_shape=[1])", x="float32[1, c, 3]"))
    with pytest.raises(plait.BackendError, match="onnxruntime failed"):
        loaded(noise(1, 0, 3))
    assert capfd.readouterr() == ("", "")


@pytest.fixture
def fused(monkeypatch, tmp_path):
    """The op types that ONNX Runtime ends up with."""
    native, path = real_onnxruntime.load().capi._pybind_state, tmp_path / "optimised.onnx"
    make = native.SessionOptions

    def saving():
        options = make()
        options.optimized_model_filepath = str(path)
        return options

    def op_types(source):
        with monkeypatch.context() as patch:
            patch.setattr(native, "SessionOptions", saving)
            load(NAME, source)
        return {node.op_type for node in onnx.load(path, load_external_data=False).graph.node}

    return op_types


def test_it_fuses_what_is_exported(fused):
    weights = {"W": noise(16, 16, 3, 3), "B": noise(16), "M": noise(6, 16)}
    text = "y = Gelu(Relu(Conv(x, W, B)) @ M + B)"
    found = fused(model(text, x="float32[1, 16, 8, 8]", **weights))
    assert "Conv" in found and not found & {"Relu", "Max", "Add", "Erf"}


def test_it_fuses_quantisation_pairs(fused):
    text = """
        a = DequantizeLinear(x, 0.5, Z)
        c = Conv(a, DequantizeLinear(W, S, axis=0), DequantizeLinear(B, T, axis=0))
        y = QuantizeLinear(c, 2.0, Z)
    """
    scales = np.float32([0.1, 0.2, 0.3, 0.4])
    weights = {"W": noise(4, 3, 3, 3, dtype="int8"), "B": noise(4, dtype="int32")}
    parameters = {"S": scales, "T": scales / 2, "Z": np.uint8(9)}
    assert "QLinearConv" in fused(model(text, x="uint8[1, 3, 8, 8]", **weights, **parameters))
