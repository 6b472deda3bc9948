"""Each of the operators that ONNX Runtime's quantiser writes, against its own kernel."""

import numpy as np
import pytest

import plait
from tests.cases.quantisation import codes, scales
from tests.models import model, noise, run_onnxruntime

X, OUT = "x, 0.02, P", "0.03, Q"
BYTES = [
    f"QLinearAdd({X}, B, 0.01, Q, {OUT})",
    f"QLinearMul({X}, B, 0.01, Q, {OUT})",
    f"QLinearWhere(C, {X}, x, 0.05, Q, {OUT})",
    f"QLinearSigmoid({X}, 0.01, Q)",
    f"QLinearLeakyRelu({X}, {OUT}, alpha=0.3)",
    f"QLinearSoftmax({X}, 0.00390625, L, axis=1, opset=13)",
    f"QLinearSoftmax({X}, 0.00390625, L, axis=2, opset=11)",
    f"QLinearConcat({OUT}, {X}, x, 0.03, Q, axis=-1)",
    f"QLinearGlobalAveragePool({X}, 0.02, Q)",
    f"QLinearAveragePool({X}, {OUT}, kernel_shape=[3, 2], pads=[1, 0, 1, 0], strides=[2, 1])",
    *(
        f"QLinearAveragePool({X}, {OUT}, kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1],"
        f" ceil_mode=1, count_include_pad={counted}, channels_last={last})"
        for counted in (0, 1)
        for last in (0, 1)
    ),
    f"QLinearGlobalAveragePool({X}, 0.02, Q, channels_last=1)",
    "QGemm(Flatten(x), 0.02, P, W, S, Z, D, 0.9, Q, transB=1, alpha=0.5)",
    f"QuantizeLinear(microsoft.DequantizeLinear({X}), {OUT})",
]
FLOATS = [
    ("QGemm(x, 0.02, P, W, S, Z, D, transB=1)", codes("uint8", 3, 120)),
    ("MatMulIntegerToFloat(x, Transpose(W), 0.02, S, P, Z, S)", codes("uint8", 2, 3, 120)),
    ("DynamicQuantizeMatMul(x, Transpose(W), S, Z, S)", noise(2, 3, 120)),
    ("DynamicQuantizeMatMul(x, Transpose(W), S)", np.zeros((3, 120), np.float32)),
]


def results(call, x, **tensors):
    source = model(f"y = microsoft.{call}", x=f"{x.dtype}{list(x.shape)}", **tensors)
    return plait.load(source, strict=True)(x), *run_onnxruntime(source, {"x": x})


def weights(dtype):
    return {
        "P": np.asarray(40, dtype),
        "Q": np.asarray(90, dtype),
        "L": np.asarray(np.iinfo(dtype).min, dtype),
        "B": codes(dtype, 5, 6),
        "C": noise(5, 6, dtype="bool"),
        # Seven bits, since its kernels for older CPUs saturate on pairs of large products.
        "W": codes("int8", 7, 120) // 2,
        "S": scales(7),
        "Z": np.zeros(7, np.int8),
        "D": noise(7, dtype="int32") * 500,
    }


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("call", BYTES)
def test_bytes_agree_within_one_step(call, dtype):
    found, expected = results(call, codes(dtype, 3, 4, 5, 6), **weights(dtype))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 3
    assert abs(found.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(("call", "x"), FLOATS)
def test_products_give_floats(call, x):
    np.testing.assert_allclose(*results(call, x, **weights("uint8")), rtol=1e-5, atol=1e-5)


def test_a_concatenation_with_an_input_missing_is_refused():
    with pytest.raises(plait.ModelError, match="three inputs for each part"):
        plait.load(
            model(
                f"y = microsoft.QLinearConcat({OUT}, x, 0.5, axis=0)", x="uint8[2]", Q=np.uint8(0)
            )
        )
