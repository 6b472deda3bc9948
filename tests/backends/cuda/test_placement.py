"""What runs beside the GPU: the CPU's clusters, shapes, branches and loops."""

import numpy as np
import pytest

import plait
from tests.models import assert_agree, model, noise, run_onnxruntime
from tests.ops import test_control_flow as flow

MIXED = model(
    "t = Tanh(x)\ns = ScatterND(t, i, u)\ny = Exp(s)\ny_side = Sin(x)",
    x="float32[n, 4]",
    i="int64[1, 1]",
    u="float32[1, 4]",
)
FEEDS = {"x": noise(5, 4), "i": np.array([[2]]), "u": noise(1, 4)}


def transfers(loaded, feeds):
    return [(row["to"], row["runs"]) for row in loaded.explain(feeds).to_dict()["transfers"]]


@pytest.mark.parametrize("executor", [None, "linear", "parallel"])
def test_what_the_gpu_refuses_runs_on_the_cpu(gpu, executor):
    loaded = plait.load(MIXED, backends=["cuda", "cpu"], strict=True, executor=executor)
    expected = run_onnxruntime(MIXED, FEEDS)
    assert_agree(loaded.run(FEEDS).values(), expected)
    resident = loaded.run({name: gpu.place(x) for name, x in FEEDS.items()})
    assert_agree(map(gpu.fetch, resident.values()), expected)
    assert loaded.explain(FEEDS).placement == {
        "t": "cuda",
        "s": "cpu",
        "y": "cuda",
        "y_side": "cuda",
    }
    assert sorted(transfers(loaded, FEEDS)) == [("cuda", 1)] * 2 + [("host", 1)] * 3


def test_the_cpu_beside_a_gpu_in_float16_gives_no_warning(gpu, recwarn):
    plait.load(MIXED, backends=["cuda", "cpu"], precision="f16")
    assert not [each for each in recwarn if "cannot compute" in str(each.message)]


def test_measured_placement(gpu):
    loaded = plait.load(MIXED, backends=["cuda", "cpu"], placement="measured")
    assert_agree(loaded.run(FEEDS).values(), run_onnxruntime(MIXED, FEEDS))


@pytest.mark.parametrize("others", [["cpu"], []])
def test_shapes_stay_on_the_host(gpu, others):
    source = model("size = n * 2\ny = Exp(Reshape(x, size))", x="float32[24]", n="int64[2]")
    loaded = plait.load(source, backends=["cuda", *others], strict=True)
    feeds = {"x": noise(24), "n": np.array([2, 3])}
    assert_agree(loaded.run(feeds).values(), [np.exp(noise(24)).reshape(4, 6)])
    assert loaded.explain(feeds).placement["size"] != "cuda"
    assert transfers(loaded, feeds) == [("cuda", 1), ("host", 1)]


def test_a_loop_keeps_its_tensors_on_the_device(gpu):
    text = """(int64 m, float[n, 8] x, float[8, 8] w) => (float[] y, int64 count) {
        zero = Constant<value = int64 {0}>()
        y, count = Loop(m, "", x, zero) <body = body (int64 i, bool c, float[] p, int64 k)
            => (bool go, float[] q, int64 next) {
                go = Identity(c)
                next = Add(k, i)
                t = MatMul(p, w)
                q = Tanh(t)
            }>
    }"""
    source, feeds = flow.parse(text), {"m": flow.i64(7), "x": noise(3, 8), "w": noise(8, 8) / 3}
    loaded = plait.load(source, backends=["cuda", "cpu"], strict=True)
    assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))
    assert sorted(transfers(loaded, feeds)) == [("cuda", 1), ("cuda", 1), ("host", 1)]


FLOWS = {
    "then": (flow.BRANCH, {"c": flow.YES, "x": noise(2, 40), "w": noise(40, 40) / 9}),
    "else": (flow.BRANCH, {"c": flow.NO, "x": noise(2, 40), "w": noise(40, 40) / 9}),
    "swap": (flow.SWAP, {"m": flow.i64(5), "a": noise(3, 3), "b": noise(3, 3, seed=1)}),
    "until": (
        flow.UNTIL,
        {"m": flow.i64(50), "start": flow.YES, "x": noise(4), "bound": np.array(6, "f4")},
    ),
    "nested": (flow.NESTED, {"m": flow.i64(4), "x": noise(2, 70), "w": noise(70, 70) / 9}),
    "no trip": (flow.NESTED, {"m": flow.i64(0), "x": noise(2, 70), "w": noise(70, 70)}),
}


@pytest.mark.parametrize("name", FLOWS)
def test_control_flow(gpu, name):
    source, feeds = flow.parse(FLOWS[name][0]), FLOWS[name][1]
    loaded = plait.load(source, backends=["cuda", "cpu"], strict=True)
    expected = run_onnxruntime(source, feeds)
    assert_agree(loaded.run(feeds).values(), expected)
    results = loaded.run({key: gpu.place(x) for key, x in feeds.items()})
    assert_agree(map(gpu.fetch, results.values()), expected)
    assert "cuda" in loaded.explain(feeds).placement.values()
