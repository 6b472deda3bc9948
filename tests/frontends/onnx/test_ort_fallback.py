"""Nodes that Plait cannot import, which run on the real ONNX Runtime."""

import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

import plait
from plait.support import real_onnxruntime
from tests.models import assert_agree, model, noise, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore:these nodes run on")

POOL = "microsoft.MaxpoolWithMask({}, M, kernel_shape=[2])"
FEEDS = {"x": noise(2, 3, 6)}


def twice_pooled():
    text = f"a = {POOL.format('x * x')}; b = {POOL.format('Pad(a, [0, 0, 0, 0, 0, 1])')}; y = b + a"
    return model(text, x="float32[n, 3, 6]", M=np.ones((1, 1, 6), np.int32))


def test_each_is_one_node_and_all_share_one_warning():
    source = twice_pooled()
    with pytest.warns(UserWarning) as caught:
        loaded = plait.load(source)
        for x in noise(2, 3, 6), noise(5, 3, 6):
            assert_agree([loaded(x)], run_onnxruntime(source, {"x": x}))
    (warning,) = caught
    assert str(warning.message).splitlines() == [
        "these nodes run on ONNX Runtime:",
        *(f"  node '{name}' (MaxpoolWithMask): it has no lowering" for name in "ab"),
    ]
    placement = loaded.explain(FEEDS).placement
    assert [placement[name] for name in "aby"] == ["onnxruntime", "onnxruntime", "cpu"]


def test_strict_refuses_it_unless_onnxruntime_was_named():
    source = twice_pooled()
    plait.load(source)  # What is cached must not get past `strict`.
    for backends in ["cpu"], ["reference"]:
        with pytest.raises(plait.UnsupportedError, match=r"strict is set.*\n.*MaxpoolWithMask"):
            plait.load(source, backends=backends, strict=True)
    for named in {"backends": ["cpu", "onnxruntime"]}, {"pin": {"MaxpoolWithMask": "onnxruntime"}}:
        with warnings.catch_warnings(action="error"):
            loaded = plait.load(source, strict=True, **named)
        assert_agree([loaded(**FEEDS)], run_onnxruntime(source, FEEDS))


def test_it_is_cached_for_as_long_as_onnxruntime_is_installed(monkeypatch):
    def missing():
        raise ImportError("No module named 'onnxruntime'")

    source = twice_pooled()
    plait.load(source)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="run on ONNX Runtime"):
        patch.setattr("plait.compiler.pipeline.compile_module", None)
        assert_agree([plait.load(source)(**FEEDS)], run_onnxruntime(source, FEEDS))
    monkeypatch.setattr(real_onnxruntime, "load", missing)
    monkeypatch.setattr(real_onnxruntime, "is_installed", lambda: False)
    with pytest.raises(plait.UnsupportedError, match=r"MaxpoolWithMask.*pip install onnxruntime"):
        plait.load(source)


INSTALLED = """
import sys, numpy, plait.ort
plait.ort.install()
import onnxruntime

if __name__ == "__main__":
    x = numpy.load(sys.argv[2])
    session = onnxruntime.InferenceSession(sys.argv[1])
    with plait.load(sys.argv[1], workers=1) as model:
        numpy.save(sys.argv[2], [*session.run(None, {"x": x}), model(x)])
    assert sys.modules["onnxruntime"].InferenceSession is plait.ort.InferenceSession
"""


@pytest.mark.long
def test_after_install_and_in_a_worker(tmp_path):
    script, path, array = (tmp_path / name for name in ("main.py", "model.onnx", "x.npy"))
    script.write_text(INSTALLED)
    onnx.save(source := twice_pooled(), path)
    np.save(array, FEEDS["x"])
    subprocess.run([sys.executable, script, path, array], check=True, timeout=120)
    assert_agree(np.load(array), run_onnxruntime(source, FEEDS) * 2)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_form_that_its_lowering_does_not_cover(dtype):
    text = """a, b, c, scores = microsoft.GroupQueryAttention(
        x, None, None, None, None, N, T, None, None, None, B,
        num_heads=2, kv_num_heads=1, qk_output=1
    ); y = a * a; y1 = Neg(scores)"""
    constants = {"N": np.int32([2]), "T": np.int32(3), "B": noise(1, 2, 3, 3, dtype=dtype)}
    source = model(text, x=f"{dtype}[1, 3, 32]", **constants)
    feeds = {"x": noise(1, 3, 32, dtype=dtype)}
    with pytest.warns(UserWarning, match="ONNX Runtime:\n.*qk_output has no lowering"):
        assert_agree(plait.load(source).run(feeds).values(), run_onnxruntime(source, feeds))


def test_inside_a_loop():
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (int64 n, float[1, 1, 4] x) => (float[1, 1, 4] y) <int32[1, 1, 4] m = {1, 1, 1, 1}> {
            y = Loop(n, "", x) <body = body (int64 i, bool go, float[1, 1, 4] s) => (bool on, t) {
                on = Identity(go)
                t = com.microsoft.MaxpoolWithMask<kernel_shape = [2], pads = [1, 0]>(s, m)
            }>
        }""")
    with pytest.warns(UserWarning, match="ONNX Runtime:\n.*MaxpoolWithMask"):
        loaded = plait.load(source)
    assert loaded(np.array(2), np.float32([[[9, 1, 2, 3]]])).tolist() == [[[9, 9, 9, 3]]]


def test_a_search_with_a_subgraph():
    """Its decoder reads a table of the outer graph, which gives each token's successor."""
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (int32[b, t] ids, int32[1] longest) => (int32[b, n] y) {
            y = com.microsoft.GreedySearch(ids, longest) <eos_token_id = 0, pad_token_id = 0,
                decoder = d (int32[b, t] input_ids, int32[b, t] position_ids,
                    int32[b, u] attention_mask, float[2, b, 1, p, 2] past_0
                ) => (float[b, t, 5] logits, float[2, b, 1, u, 2] present_0) <float[5, 5] table> {
                    logits = Gather(table, input_ids)
                    present_0 = Identity(past_0)
                }>
        }""")
    table = np.roll(np.eye(5, dtype=np.float32), 1, axis=1)
    source.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    loaded = plait.load(source)
    assert loaded(np.int32([[1]]), np.int32([4])).tolist() == [[1, 2, 3, 4]]
    with pytest.raises(plait.InputError, match=r"GreedySearch.*ONNX Runtime failed.*max_length"):
        loaded(np.int32([[1, 2]]), np.int32([1]))


def test_what_it_refuses_is_an_error_that_names_the_node():
    text = f"y = {POOL.format('x')}"
    with pytest.raises(plait.UnsupportedError, match=r"node 'y'.*ONNX Runtime refuses it.*int64"):
        plait.load(model(text, x="int64[1, 1, 6]", M="int32[1, 1, 6]"))
