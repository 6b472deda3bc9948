"""What ONNX Runtime's quantisers write, and what it saves at each level of optimisation."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import matmul_bnb4_quantizer, matmul_nbits_quantizer

import plait
from plait.frontends.onnx import import_model, nchwc_blocks
from plait.tools.bench.agreement import relative_error
from tests.models import assert_agree, model, noise, run_onnxruntime
from tests.passes.harness import optimise

LEVELS = onnxruntime.GraphOptimizationLevel
LOWER = [
    pytest.param(each, marks=pytest.mark.long, id=each.name)
    for each in (LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_BASIC, LEVELS.ORT_ENABLE_EXTENDED)
]
on_each_level = pytest.mark.parametrize("level", [*LOWER, LEVELS.ORT_ENABLE_ALL])
IMAGES = {"x": noise(2, 3, 8, 8)}


def typed(source):
    """The quantisers need the outputs' types."""
    for info in source.graph.output:
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return source


def cnn(mode="linear"):
    """Every kind of convolution and pool, a gate that broadcasts, and channels to be padded."""
    text = f"""
        a = MaxPool(Relu(Conv(x, A, B, pads=[1, 1, 1, 1])), kernel_shape=[2, 2], strides=[2, 2])
        d = Clip(Conv(a, D, group=32, pads=[1, 1, 1, 1]), 0.0, 6.0)
        gated = d * Sigmoid(Conv(GlobalAveragePool(d), P) + Conv(GlobalMaxPool(d), P))
        summed = Relu(Conv(gated, G, group=2) + a)
        joined = Concat(summed, AveragePool(a, kernel_shape=[3, 3], pads=[1, 1, 1, 1]), axis=1)
        large = Resize(joined, None, [1.0, 1.0, 2.0, 2.0], mode='{mode}')
        y = Transpose(Conv(large, E), perm=[0, 2, 3, 1])
        y1 = Softmax(Gemm(Flatten(GlobalMaxPool(Conv(Erf(joined), E))), F, C))
    """
    shapes = {"A": (32, 3, 3, 3), "D": (32, 1, 3, 3), "P": (32, 32, 1, 1), "G": (32, 16, 1, 1)}
    shapes |= {"E": (20, 64, 1, 1), "F": (20, 5), "B": (32,), "C": (5,)}
    weights = {name: noise(*shape) / 4 for name, shape in shapes.items()}
    return typed(model(text, 17, x="float32[n, 3, h, w]", **weights))


def saved(source, level, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.optimized_model_filepath = str(path := folder / "saved.onnx")
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(source.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(path)


def operators(source, domain):
    return {node.op_type for node in source.graph.node if node.domain == domain}


def assert_close(source, feeds, tolerance):
    found = plait.load(source, strict=True, cache_dir=False).run(feeds).values()
    for y, expected in zip(found, run_onnxruntime(source, feeds), strict=True):
        assert y.shape == expected.shape and relative_error(y, expected) < tolerance


@on_each_level
def test_a_float_cnn(level, tmp_path):
    assert_close(saved(cnn(), level, tmp_path), IMAGES, 1e-5)


def test_the_blocked_layout_leaves_no_trace(tmp_path):
    source = saved(cnn(), LEVELS.ORT_ENABLE_ALL, tmp_path)
    if not (blocked := operators(source, nchwc_blocks.DOMAIN)):
        pytest.skip("ONNX Runtime has no blocked layout on this CPU")
    pools = {"MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"}
    assert blocked >= {"Conv", "ReorderInput", "ReorderOutput", "Upsample", *pools}
    graph = optimise(import_model(source).graph)
    assert max(node.outputs[0].rank for node in graph.nodes) == 4


@pytest.mark.parametrize("block", [8, 16])
def test_a_file_from_a_machine_with_either_block(block):
    """Its 24 channels are padded to 32 only in blocks of 16."""
    first, second = noise(24, 3, 3, 3), noise(24, 24, 1, 1)
    more, count = -24 % block, -(-24 // block)
    start = np.pad(first, [(0, more), (0, 0), (0, 0), (0, 0)]).reshape(count, block, 3, 3, 3)
    rest = np.pad(second[..., 0, 0], (0, more)).reshape(count, block, count, block)
    weights = {
        "A": start.transpose(0, 2, 3, 4, 1).reshape(-1, 3, 3, 3),
        "B": rest.transpose(0, 2, 3, 1).reshape(24 + more, -1, 1, 1),
    }
    text = "y = microsoft.ReorderOutput(microsoft.Conv(microsoft.Conv(x, A), B), channels=24)"
    source = model(text, x="float32[2, 3, 8, 8]", **weights)
    for each in (*source.graph.node, source.opset_import[1]):
        each.domain = nchwc_blocks.DOMAIN
    plain = model("y = Conv(Conv(x, A), B)", x="float32[2, 3, 8, 8]", A=first, B=second)
    found = plait.load(source, backends=["reference"])(**IMAGES)
    assert relative_error(found, *run_onnxruntime(plain, IMAGES)) < 1e-5


@pytest.mark.filterwarnings("error:.*NCHWc")
@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("a = Conv(x, W); y = a + Conv(GlobalMaxPool(a), W)", (16, 16, 1, 1)),
        ("y = Conv(Concat(x, x, axis=1), W, group=2)", (16, 16, 1, 1)),
        ("a = MaxPool(Slice(x, [0], [8], [1]), kernel_shape=[2, 2]); y = Concat(a, a, axis=1)", ()),
    ],
    ids=["broadcast", "groups", "no filters"],
)
def test_what_shows_the_block_counts_on_the_other_machine(text, shape, tmp_path, monkeypatch):
    plain = model(text, x="float32[1, 16, 3, 3]", W=noise(*shape))
    source, feeds = saved(plain, LEVELS.ORT_ENABLE_ALL, tmp_path), {"x": noise(1, 16, 3, 3)}
    (other,) = {8, 16} - {nchwc_blocks.of_this_machine()}
    monkeypatch.setattr(nchwc_blocks, "of_this_machine", lambda: other)
    found = plait.load(source, backends=["reference"]).run(feeds).values()
    assert_agree(found, run_onnxruntime(plain, feeds))


def test_a_file_that_fits_either_block_is_read_as_onnxruntime_reads_it(tmp_path):
    plain = model("y = Conv(x, W)", x="float32[1, 16, 3, 3]", W=noise(32, 16, 2, 2))
    source, feeds = saved(plain, LEVELS.ORT_ENABLE_ALL, tmp_path), {"x": noise(1, 16, 3, 3)}
    if not operators(source, nchwc_blocks.DOMAIN):
        pytest.skip("ONNX Runtime has no blocked layout on this CPU")
    for _ in "compiled", "cached":
        with pytest.warns(UserWarning, match="NCHWc.*right only if.*ORT_ENABLE_EXTENDED"):
            loaded = plait.load(source, backends=["reference"], cache_dir=tmp_path / "cache")
        assert_agree(loaded.run(feeds).values(), run_onnxruntime(plain, feeds))


@pytest.mark.long
@on_each_level
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_a_statically_quantised_cnn(form, level, tmp_path):
    samples = iter([IMAGES])
    quantization.quantize_static(
        cnn("nearest"),  # ONNX Runtime truncates interpolated integers.
        path := tmp_path / "int8.onnx",
        SimpleNamespace(get_next=lambda: next(samples, None)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,  # Or ONNX Runtime's sums of pairs saturate.
    )
    source = saved(onnx.load(path), level, tmp_path)
    if level == LEVELS.ORT_ENABLE_ALL:
        assert operators(source, "com.microsoft") >= {"QLinearConv", "NhwcMaxPool"}
    assert_close(source, IMAGES, 1e-2)


@on_each_level
def test_a_dynamically_quantised_text_model(level, tmp_path):
    text = """
        x, counts = microsoft.EmbedLayerNormalization(ids, ids, E, E, E, G, G)
        mixed = microsoft.Attention(x, A, B, num_heads=2)
        y = Relu(mixed @ M + G); y1 = LSTM(z, W, R, hidden_size=8)
    """
    shapes = {"E": (9, 8), "G": (8,), "A": (8, 24), "B": (24,), "M": (8, 8)}
    weights = {n: noise(*s) / 2 for n, s in (shapes | {"W": (1, 32, 8), "R": (1, 32, 8)}).items()}
    quantization.quantize_dynamic(
        typed(model(text, 17, ids="int32[n, t]", z="float32[t, n, 8]", **weights)),
        path := tmp_path / "int8.onnx",
        reduce_range=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    source = saved(onnx.load(path), level, tmp_path)
    emitted = {"QEmbedLayerNormalization", "QAttention", "DynamicQuantizeLSTM"}
    assert operators(source, "com.microsoft") >= emitted
    assert_close(source, {"ids": np.int32([[1, 8, 0, 3], [2, 2, 5, 7]]), "z": noise(4, 2, 8)}, 1e-2)


@pytest.mark.long
@on_each_level
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("form", ["QOperator", "QDQ", "bnb4"])
def test_weights_of_4_bits(form, symmetric, level, tmp_path):
    weights = {"E": noise(9, 64), "W": noise(64, 24), "B": noise(24)}
    plain = typed(model("y = Gather(E, ids) @ W + B", ids="int64[n, t]", **weights))
    if form == "bnb4":
        quantiser = matmul_bnb4_quantizer.MatMulBnb4Quantizer(plain, int(symmetric), 32)
    else:
        kinds = ("MatMul", "Gather") if form == "QOperator" else ("MatMul",)
        quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(
            plain,
            block_size=32,
            is_symmetric=symmetric,
            quant_format=quantization.QuantFormat[form],
            op_types_to_quantize=kinds,
        )
    quantiser.process()
    source = saved(quantiser.model.model, level, tmp_path)
    assert not any(each.name == "W" for each in source.graph.initializer)
    assert_close(source, {"ids": np.array([[1, 8, 0], [2, 5, 7]])}, 1e-2)
