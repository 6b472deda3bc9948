"""ONNX Runtime's own operators: in whole models, at their edges, and when they are malformed."""

import numpy as np
import pytest

import plait
from plait.frontends.onnx import import_model
from tests.models import assert_agree, model, noise, run_onnxruntime
from tests.passes.harness import optimise


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def decoder():
    """One layer, as ONNX Runtime's model builder writes it."""
    text = """
        lengths = Cast(ReduceSum(mask, [1]) - [1], to=INT32)
        total = Cast(Gather(Shape(mask), 1), to=INT32)
        x = Gather(E, ids)
        normed = SimplifiedLayerNormalization(x, G)
        qkv = microsoft.MatMulNBits(normed, W, Z, K=64, N=128, block_size=32)
        mixed, y_k, y_v = microsoft.GroupQueryAttention(
            qkv, None, None, pk, pv, lengths, total, C, S, num_heads=4, kv_num_heads=2, do_rotary=1
        )
        y = microsoft.SkipSimplifiedLayerNormalization(mixed, x, G)
    """
    angles = np.arange(40)[:, None] * 0.5 ** np.arange(8)
    return model(
        text,
        ids="int64[batch, new]",
        mask="int64[batch, total]",
        pk="float32[batch, 2, past, 16]",
        pv="float32[batch, 2, past, 16]",
        E=noise(20, 64),
        G=noise(64),
        W=octets(128, 2, 16),
        Z=noise(128, 2) / 32,
        C=np.cos(angles).astype(np.float32),
        S=np.sin(angles).astype(np.float32),
    )


def test_a_decoder_agrees_over_prompts_and_tokens(backend):
    proto = decoder()
    loaded = plait.load(proto, backends=[backend], strict=True)
    keys = values = noise(1, 2, 0, 16)
    for new in (17, 1, 1, 5, 1):
        mask = np.ones((1, keys.shape[2] + new), np.int64)
        feeds = {"ids": noise(1, new, dtype="int64"), "mask": mask, "pk": keys, "pv": values}
        found = loaded.run(feeds)
        assert_agree(found.values(), run_onnxruntime(proto, feeds))
        keys, values = found["y_k"], found["y_v"]


@pytest.mark.parametrize(
    ("capacity", "earlier", "chunks"),
    [(4, [0], (2, 1, 1, 1, 9, 1)), (7, [0], (11, 1, 1, 1, 1, 3, 1)), (7, [3, 9], (1,) * 6)],
)
def test_a_cache_that_holds_only_a_window(capacity, earlier, chunks, backend):
    text = """y, y_k, y_v = microsoft.GroupQueryAttention(
        x, None, None, pk, pv, n, t, C, S,
        num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size=4, sliding_window_cache=1
    )"""
    cache = "float32[b, 2, c, 16]"
    inputs = {"x": "float32[b, s, 128]", "pk": cache, "pv": cache, "n": "int32[b]", "t": "int32[]"}
    proto = model(text, **inputs, C=noise(30, 8), S=noise(30, 8, seed=1))
    loaded = plait.load(proto, backends=[backend], strict=True)
    totals = np.array(earlier, np.int32)
    ours = theirs = dict.fromkeys(("pk", "pv"), noise(len(totals), 2, capacity, 16))
    for step, chunk in enumerate(chunks):
        totals += chunk
        x = noise(len(totals), chunk, 128, seed=step)
        feeds = {"x": x, "n": totals - 1, "t": np.array(totals.max())}
        found = list(loaded.run(feeds | ours).values())
        expected = run_onnxruntime(proto, feeds | theirs)
        for row, total in enumerate(totals):
            held = min(total, 4 + (total - 4) % (capacity - 3))
            specified = (
                [y[row], k[row, :, :held], v[row, :, :held]] for y, k, v in (found, expected)
            )
            assert_agree(*specified)
        ours, theirs = ({"pk": k, "pv": v} for _, k, v in (found, expected))


def test_a_decoder_is_one_graph_whose_keys_are_not_repeated():
    graph = optimise(import_model(decoder()).graph)
    (attention,) = (node for node in graph.nodes if node.op.name == "Attention")
    assert [value.shape[1:3] for value in attention.inputs[:3]] == [(2, 2), (2, 1), (2, 1)]
    assert not graph.definitions


@pytest.mark.parametrize("weights", ["W", "Reshape(W, [512, 32, 16])"])
def test_large_weights_stay_packed(weights):
    text = f"y = microsoft.MatMulNBits(x, {weights}, S, Z, K=1024, N=512, block_size=32)"
    tensors = {"W": octets(512, 512), "S": noise(512, 32), "Z": octets(512, 16)}
    graph = optimise(import_model(model(text, x="float32[n, 1024]", **tensors)).graph)
    assert [node.op.name for node in graph.nodes] == ["DequantisingMatMul"]


def test_packed_inputs_of_multi_head_attention():
    """ONNX Runtime takes these only on a GPU, so it is given the parts."""
    packed = noise(2, 3, 2, 3, 4)
    parts = {name: packed[:, :, :, i].reshape(2, 3, 8) for i, name in enumerate("QKV")}
    call = "y = microsoft.MultiHeadAttention({}, num_heads=2)"
    expected = run_onnxruntime(model(call.format("Q, K, V"), **parts), {})
    for inputs, x in (("x", packed), ("Q, x", packed[:, :, :, 1:])):
        proto = model(call.format(inputs), x=f"float32{list(x.shape)}", Q=parts["Q"])
        assert_agree([plait.load(proto, strict=True)(x)], expected)


TENSORS = {
    "x": "float32[2, 3, 32]",
    "n": "int32[2]",
    "P": noise(2, 2, 4, 16),
    "T": np.int32(7),
    "C": noise(6, 8),
    "W": noise(32, 96),
    "Q": octets(4, 1, 16),
    "S": noise(4, 1),
}
GQA = "GroupQueryAttention(x, x, x, P, P, n, T{}, num_heads=2, kv_num_heads=2)"
NBITS = "MatMulNBits(x, Q, S{}, K=32, N=4, block_size=32)"


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("Gelu()", "input 0 .* is missing"),
        ("BiasGelu(x, None)", "input 1 .* is missing"),
        ("BiasGelu(x, [1.0])", "size of 32 on axis 0 of the bias"),
        ("QuickGelu(n)", "floating-point"),
        ("QuickGelu(x, alpha='big')", "expected a float"),
        ("Attention(x, W)", "'num_heads' is missing"),
        ("Attention(x, W, num_heads=0)", "at least 1 of the heads"),
        ("Attention(x, W, num_heads=5)", "cannot divide 32 into 5 heads"),
        ("Attention(x, W, num_heads=2, qkv_hidden_sizes=[48, 48])", "3 positive hidden sizes"),
        ("Attention(x, W, None, [1, 2, 3], num_heads=2)", "one or two offsets"),
        ("MultiHeadAttention(x, x, x, None, None, None, P, num_heads=2)", "come together"),
        ("GroupQueryAttention(x, x, x, num_heads=2, kv_num_heads=2)", "is missing"),
        (GQA.format(", do_rotary=1"), "needs cos_cache"),
        (GQA.format(", local_window_size=0"), "window"),
        (GQA.format(", sliding_window_cache=1"), "needs a local_window_size"),
        (GQA.format(", sliding_window_cache=1, local_window_size=5"), "does not fit a cache of 4"),
        ("RotaryEmbedding(x, [0], C, C, num_heads=1)", "16 pairs .* tables have 8"),
        ("SkipLayerNormalization(x, x, S)", "the scale of rank 1"),
        ("FusedConv(x, x, pads=1)", "a list of integers"),
        (NBITS.format(", bits=8"), "expected 128 elements in B"),
        (NBITS.format(", n"), "zero_points of uint8"),
    ],
)
def test_a_malformed_node_is_a_model_error(call, complaint):
    with pytest.raises(plait.ModelError, match=f"node 'y'.*{complaint}"):
        plait.load(model(f"y = microsoft.{call}", **TENSORS))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("Gelu(x, x=1)", "attribute 'x'"),
        ("Gelu(x, colour=1)", "attribute 'colour'"),
        ("Attention(x, W, num_heads=2, do_rotary=1)", "do_rotary"),
        ("FusedGemm(x, W, activation='Cosh')", "'Cosh'"),
        (GQA.format(", None, None, None, None, None, [1.0]"), "input 12"),
        (GQA.format(", qk_output=1"), "qk_output"),
        (NBITS.format(", bits=3"), "3 bits"),
        (NBITS.format(", None, n"), "g_idx"),
    ],
)
def test_a_form_that_is_not_covered_is_refused_under_strict(call, complaint):
    with pytest.raises(plait.UnsupportedError, match=f"node 'y'.*{complaint}"):
        plait.load(model(f"y = microsoft.{call}", **TENSORS), strict=True)


@pytest.mark.parametrize(
    ("call", "numbers"),
    [
        (GQA.format(""), [6, 7]),
        (GQA.format(""), [-1, 6]),
        (GQA.format(", C, C, do_rotary=1"), [5, 6]),
        (GQA.format("").replace("T", "9"), [8, 6]),
        ("RotaryEmbedding(x, Expand(Unsqueeze(n, [1]), [2, 3]), C, C)", [0, -1]),
    ],
)
def test_a_position_out_of_range_is_an_error(call, numbers, backend):
    loaded = plait.load(model(f"y = microsoft.{call}", **TENSORS), backends=[backend])
    loaded(noise(2, 3, 32), np.array([4, 5], np.int32))
    with pytest.raises(plait.InputError, match=r"node 'y'.*out of range"):
        loaded(noise(2, 3, 32), np.array(numbers, np.int32))
