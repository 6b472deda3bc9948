"""The experimental and contrib operators, against ONNX Runtime.

Where it has a kernel only for GPUs, it runs the graph that its optimiser would have fused.
"""

import numpy as np
import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention

import plait
from tests.models import assert_agree, model, noise, run_onnxruntime


def i32(*values):
    return np.array(values, np.int32)


def levels(*shape, dtype="int8"):
    """Small enough that ONNX Runtime's sums of pairs cannot saturate."""
    return np.random.default_rng(shape).integers(-60 * (dtype == "int8"), 60, shape).astype(dtype)


def agrees(text, tensors, opset=21, unfused=None, tolerance=None):
    """The first axis of each input of several varies."""
    feeds = {name: x for name, x in tensors.items() if name.islower()}
    shapes = {n: [f"n{len(x)}", *x.shape[1:]] if x.ndim > 1 else x.shape for n, x in feeds.items()}
    declared = {n: f"{x.dtype}[{','.join(map(str, shapes[n]))}]" for n, x in feeds.items()}
    source, oracle = (model(each, opset, **tensors | declared) for each in (text, unfused or text))
    found = plait.load(source, strict=True, cache_dir=False).run(feeds).values()
    if tolerance is None:
        assert_agree(found, run_onnxruntime(oracle, feeds))
        return
    for y, expected in zip(found, run_onnxruntime(oracle, feeds), strict=True):
        np.testing.assert_allclose(y, expected, atol=tolerance, strict=True)


@pytest.mark.parametrize("opset", [1, 8])
def test_experimental_operators(opset):
    text = """
        y1 = Affine(x, alpha=2.0, beta=1.0); y2 = ScaledTanh(x, alpha=2.0, beta=0.5)
        y3 = ParametricSoftplus(x, alpha=2.0, beta=0.5); y4 = ThresholdedRelu(x, alpha=0.5)
        y5 = Scale(x, scale=3.0); y6 = ImageScaler(x, scale=2.0, bias=[1.0, 2.0, 3.0])
        y7 = Crop(x, border=[1, 2, 0, 1]); y8 = Crop(x, border=[1, 2, 0, 1], scale=[3, 2])
        y9 = DynamicSlice(x, [1], [-1], [3]); y10 = MemcpyToHost(MemcpyFromHost(x))
        y11 = MeanVarianceNormalization(x)
        y12 = MeanVarianceNormalization(x, across_channels=1, normalize_variance=0)
    """
    text += "    y13 = Reshape(x, shape=[0, -1])" * (opset < 5)
    agrees(text, {"x": noise(2, 3, 6, 5) + 1}, opset)


def test_operators_that_onnx_has_since_adopted():
    text = """
        y1 = microsoft.ExpandDims(x, A); y2 = microsoft.GatherND(x, [[1, 2]])
        y3 = microsoft.Pad(x, [0, 1, 0, 0, 0, 2], [2.0]); y4 = microsoft.Trilu(x, 1, upper=0)
        y5 = microsoft.Range(1.0, 4.0); y6 = microsoft.SampleOp(x)
        y7 = microsoft.TransposeMatMul(x, x, transA=1, alpha=2.0)
        y8 = microsoft.UnfoldTensor(x, dim=1, size=3, step=2)
        y9, y10, y11 = microsoft.Unique(u)
        y12 = microsoft.GridSample(Unsqueeze(x, [1]), G)
        y13 = microsoft.ConvTransposeWithDynamicPads(x, W, [1, 0], strides=[2])
    """
    tensors = {"x": noise(2, 7, 3), "u": np.float32([2, 1, 1, 3, 2]), "A": np.int32(-1)}
    agrees(text, tensors | {"G": noise(2, 2, 2, 2), "W": noise(7, 2, 3)})


def test_linear_algebra():
    text = """
        y1 = microsoft.CDist(x, Z, metric='euclidean')
        y2 = microsoft.CDist(x, Z, metric='sqeuclidean')
        y3 = microsoft.Inverse(m); y4 = microsoft.MatMulInteger16(I, J)
    """
    shorts = {n: (noise(3, 3, seed=i) * 9000).astype(np.int16) for i, n in enumerate("IJ")}
    matrices = noise(2, 3, 3) + 4 * np.eye(3, dtype=np.float32)
    agrees(text, {"x": noise(3, 4), "Z": noise(5, 4), "m": matrices, **shorts})


def test_a_singular_matrix_is_an_error():
    loaded = plait.load(model("y = microsoft.Inverse(x)", x="float32[2, 2]"))
    with pytest.raises(plait.InputError, match=r"node 'y'.*Singular"):
        loaded(np.ones((2, 2), np.float32))


def test_crops():
    text = """
        y1 = microsoft.CropAndResize(x, boxes, I, S, extrapolation_value=7.0)
        y2 = microsoft.CropAndResize(x, boxes, I, T, mode='nearest')
    """
    boxes = np.float32([[0, 0, 1, 1], [0.1, 0.9, 0.7, 0.2], [-0.2, 0.3, 1.2, 1]])
    sizes = {"I": i32(1, 0, 1), "S": i32(3, 4), "T": i32(1, 7)}
    agrees(text, {"x": noise(2, 3, 5, 6), "boxes": boxes, **sizes})


def test_words_from_their_letters():
    words = i32([1, 2, 3, 4, 0], [2, 0, 0, 0, 0])
    weights = {"W": noise(4, 1, 2, 3), "B": noise(4), "C": noise(5, 3)}
    text = "y = microsoft.WordConvEmbedding(words, W, B, C)"
    agrees(text, {"words": words, **weights})
    # ONNX Runtime leaves the row of an empty word unwritten.
    assert not plait.load(model(text, words="int32[2, 5]", **weights))(0 * words).any()


def test_gates():
    text = """
        y1 = microsoft.GatedAdd(x, z, g); y2 = microsoft.ScaledSiLU(x, alpha=2.0)
        y3 = microsoft.ScaledSiLU(x, 3.0); y4 = microsoft.GatedRMSNorm(x, S, z)
        y5 = microsoft.GatedRMSNorm(x, S, z, activation='sigmoid')
        y6, y7 = microsoft.LinearAttentionGate(x, B, B, z)
    """
    inputs = {"x": noise(2, 2, 6), "z": noise(2, 2, 6, seed=1), "g": noise(2, 2, 1)}
    agrees(text, inputs | {"S": noise(3), "B": noise(6)})


def test_the_fusions_of_diffusion_models():
    fused = """
        y1 = microsoft.GroupNorm(x, G, B, groups=2, activation=1)
        y2, y3 = microsoft.SkipGroupNorm(x, G, B, s, G, groups=2, activation=0)
        y4 = microsoft.NhwcConv(x, Transpose(W, perm=[0, 2, 3, 1]), B, pads=[1, 0, 1, 1])
        y5 = microsoft.NhwcFusedConv(x, W, B, x, pads=[1, 0, 1, 1], activation='Relu')
        y6 = microsoft.BiasAdd(x, B, x); y7 = microsoft.BiasSplitGelu(x, B)
        y8 = microsoft.GemmFastGelu(x, M, B)
    """
    first, last = (
        "Transpose({}, perm=[0, 3, 1, 2])".format,
        "Transpose({}, perm=[0, 2, 3, 1])".format,
    )
    unfused = f"""
        a = {last(f"GroupNormalization({first('x')}, G, B, num_groups=2)")}; y1 = a * Sigmoid(a)
        total = x + Unsqueeze(s, [1, 2]) + G
        y2 = {last(f"GroupNormalization({first('total')}, G, B, num_groups=2)")}
        y3 = Identity(total); y4 = {last(f"Conv({first('x')}, W, B, pads=[1, 0, 1, 1])")}
        y5 = Relu(y4 + x); y6 = x + B + x
        left, right = Split(x + B, axis=-1, num_outputs=2); y7 = left * Gelu(right)
        y8 = Gelu(x @ M + B, approximate='tanh')
    """
    weights = {"G": noise(6), "B": noise(6, seed=1), "W": noise(6, 6, 3, 2), "M": noise(6, 6)}
    agrees(fused, {"x": noise(2, 4, 5, 6), "s": noise(2, 6), **weights}, unfused=unfused)


@pytest.mark.parametrize("both_ways", [0, 1])
def test_the_position_bias_of_t5(both_ways):
    table, places = noise(32, 3), torch.arange(150)
    attributes = f"max_distance=128, is_bidirectional={both_ways}"
    text = f"y = microsoft.RelativePositionBias(T, n, n, {attributes})"
    loaded = plait.load(model(text, n="int64[]", T=table.T.reshape(32, 3)), strict=True)
    buckets = T5Attention._relative_position_bucket(places - places[:, None], bool(both_ways))
    assert_agree([loaded(np.array(150))], [table[buckets].transpose(2, 0, 1)[None]])


def test_quantised_images_with_channels_last():
    text = """
        y1 = microsoft.NhwcMaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
        y2 = microsoft.QLinearConv(x, 0.1, X, W, 0.013, Z, 0.07, X, channels_last=1)
    """
    tensors = {"x": levels(2, 5, 5, 3, dtype="uint8"), "W": levels(4, 3, 2, 2)}
    agrees(text, tensors | {"X": np.uint8(30), "Z": np.int8(0)})


def test_quantised_transformers():
    text = """
        y1, y2 = microsoft.QAttention(x, W, B, 0.01, S, m, X, Z, p, num_heads=2, unidirectional=1)
        y3, y4 = microsoft.QEmbedLayerNormalization(
            ids, mask, E, E, F, G, G, mask, 0.1, 0.2, 0.3, 0.01, 0.02, X, U, X, U, X
        )
    """
    octets = {"x": (2, 3, 8), "E": (4, 8), "F": (2, 8), "G": (8,)}
    tensors = {name: levels(*shape, dtype="uint8") for name, shape in octets.items()}
    tensors |= {"W": levels(8, 24), "B": noise(24), "S": abs(noise(24)) / 50, "Z": levels(24) // 9}
    tensors |= {"m": i32(4, 2), "p": noise(2, 2, 2, 1, 4), "X": np.uint8(30), "U": np.uint8(7)}
    agrees(text, tensors | {"ids": i32([1, 3]), "mask": i32([1, 0])})


@pytest.mark.parametrize(
    ("lengths", "tolerance"), [("None", 1e-5), pytest.param("L", 1e-2, marks=pytest.mark.long)]
)
def test_a_quantised_lstm(lengths, tolerance):
    """Uneven lengths move the state's scale, and so its roundings."""
    text = f"""y, y_h, y_c = microsoft.DynamicQuantizeLSTM(
        x, W, R, B, {lengths}, H, H, P, S, Z, T, U, hidden_size=8, direction='bidirectional'
    )"""
    tensors = {"x": noise(5, 3, 4), "W": levels(2, 4, 32), "R": levels(2, 8, 32), "L": i32(5, 2, 3)}
    tensors |= {"B": noise(2, 64), "H": noise(2, 3, 8), "P": noise(2, 24)}
    tensors |= {"S": abs(noise(2, 32)) / 60, "Z": np.zeros((2, 32), np.int8)}
    tensors |= {"T": abs(noise(2)) / 60, "U": np.zeros(2, np.int8)}
    agrees(text, tensors, tolerance=tolerance)


def test_a_quantised_lstm_with_large_weights_does_not_saturate():
    """ONNX Runtime's does on x86 without VNNI, so the float layer is the oracle."""
    w, r = (np.sign(noise(1, n, 32)).astype(np.int8) * 127 for n in (4, 8))
    tensors = {
        "x": abs(noise(5, 1, 4)),
        "W": w,
        "R": r,
        "S": np.float32([2**-9]),
        "Z": np.int8([0]),
    }
    tensors |= {
        n: m.transpose(0, 2, 1) * np.float32(2**-9) for n, m in zip("AB", (w, r), strict=True)
    }
    text = "y = microsoft.DynamicQuantizeLSTM(x, W, R, {}S, Z, S, Z, hidden_size=8)"
    agrees(text.format("None, " * 5), tensors, 21, "y = LSTM(x, A, B, hidden_size=8)", 3e-3)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("Crop(x, border=[3, 0, 3, 0])", "cannot crop 6 from an axis of size 5"),
        ("Crop(x, border=[1, 1])", "cannot crop by the border"),
        ("ImageScaler(x, bias=[1.0])", "expected 1 channels, found 3"),
        ("ScaledTanh(x)", "'alpha' is missing"),
        ("microsoft.UnfoldTensor(x, size=6)", "a slice of 6 is longer"),
        ("microsoft.CDist(x, x)", "A of rank 2"),
        ("microsoft.Inverse(x)", "square matrices"),
        ("microsoft.GroupNorm(x, x, x, groups=2, activation=0)", "5 channels do not make 2 groups"),
        ("microsoft.RelativePositionBias([[1.0]], 2, 2, max_distance=9)", "1 buckets do not span"),
    ],
)
def test_a_malformed_node_is_a_model_error(call, complaint):
    with pytest.raises(plait.ModelError, match=f"node 'y'.*{complaint}"):
        plait.load(model(f"y = {call}", 9, x="float32[2, 3, 4, 5]"))
