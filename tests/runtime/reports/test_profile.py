"""`Model.profile`."""

import json
from itertools import combinations

import numpy as np
import pytest

import plait
from tests.backends.fakes import Fake, install, taking
from tests.models import model, noise
from tests.ops.test_control_flow import parse

V, W = noise(64, 256) / 8, noise(256, 32) / 16
LAYERS = model("a = x @ V; r = Relu(a); y = r @ W", x="float32[n, 64]", V=V, W=W)
X = noise(100, 64)


def test_each_kernel_has_its_nodes_and_rates():
    report = plait.load(LAYERS).profile({"x": X}).to_dict()
    first, second = report["kernels"]
    assert (sorted(first["nodes"]), second["nodes"]) == (["a", "r"], ["y"])
    assert first["gflops"] * first["ms"] * 1e6 == pytest.approx((2 * 64 + 1) * 100 * 256)
    assert second["gbps"] * second["ms"] * 1e6 == pytest.approx(4 * 100 * (256 + 32) + W.nbytes)
    assert 0 < first["ms"] + second["ms"] <= report["clusters"][0]["execution_ms"] <= report["ms"]
    assert min(report["ceilings"]["cpu"].values()) > 0


def test_peak_memory_is_the_arena_and_the_result():
    report = plait.load(LAYERS, threads=1).profile({"x": X}).to_dict()
    assert report["clusters"][0]["arena_bytes"] == 100 * 256 * 4
    assert report["peak_bytes"] == 100 * (256 + 32) * 4


def test_time_is_charged_to_the_cluster_that_spent_it(monkeypatch):
    install(monkeypatch, Fake("slow", before=taking(Max=0.05)))
    clusters = plait.load(LAYERS, pin={"r": "slow"}).profile({"x": X}).to_dict()["clusters"]
    assert [each["backend"] for each in clusters] == ["cpu", "slow", "cpu"]
    assert clusters[1]["execution_ms"] >= 50


def test_a_sunk_loops_kernels_count_their_trips():
    source = parse("""(int64 m, float[40] x) => (float[40] y) { y = Loop(m, , x) <
        body = b (int64 i, bool c, float[40] p) => (bool d, float[40] q) {
            d = Identity(c) [step] q = Tanh(p) }> }""")
    kernels = plait.load(source).profile({"m": 7, "x": noise(40)}).to_dict()["kernels"]
    assert max(each["runs"] for each in kernels if each["nodes"] == ["step"]) == 7


def test_the_trace_nests_as_perfetto_requires(tmp_path):
    plait.load(LAYERS, pin={"r": "reference"}).profile({"x": X}).save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {"call", "cluster 2: reference", "look-up", "execution"} < {e["name"] for e in spans}
    assert [e["args"]["nodes"] for e in spans if "nodes" in e["args"]] == [["a"], ["y"]]
    # It cuts each number to whole nanoseconds, and forgives no overlap.
    intervals = sorted((int(1000 * e["ts"]), -int(1000 * e["dur"])) for e in spans)
    for (start, length), (later, other) in combinations(intervals, 2):
        assert later >= start - length or later - other <= start - length


def test_a_callback_receives_tensors_that_were_fused_away():
    loaded, seen = plait.load(LAYERS), {}
    loaded.profile({"x": X}, on_tensor=seen.__setitem__)
    assert list(seen) == ["a", "r", "y"]
    np.testing.assert_allclose(seen["a"], X @ V, atol=1e-5)
    seen.clear()
    loaded.profile({"x": X}, on_tensor=seen.__setitem__, tensors=["r"])
    assert list(seen) == ["r"]
    with pytest.raises(plait.InputError, match="no tensor 'rr'; the closest are 'r'"):
        loaded.profile({"x": X}, on_tensor=print, tensors=["rr"])


def test_a_fault_under_the_profiler_is_the_usual_error():
    loaded = plait.load(model("e = Exp(x); y = Gather(e, i)", x="float32[3]", i="int64[1]"))
    with pytest.raises(plait.InputError, match=r"'y'.*index 3"):
        loaded.profile({"x": noise(3), "i": [3]})
