"""The order, the overlap and the memory of a plan's steps."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from plait.support.options import EXECUTORS
from tests.backends.fakes import Fake, Remote, has, install
from tests.models import assert_agree, model, noise

WEIGHTS = {"W": noise(256, 256) / 16, "V": noise(256, 256, seed=1) / 16}
FORK = model("a = Tanh(x @ W); b = Sin(x @ V); y = a + b", x="float32[n, 256]", **WEIGHTS)
PATIENCE = 30


def fork_of(x):
    return np.tanh(x @ WEIGHTS["W"]) + np.sin(x @ WEIGHTS["V"])


def until_cancelled(context):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        context.check()
        time.sleep(0.001)
    raise AssertionError("it was never cancelled")


def test_dataflow_starts_with_the_longest_way_ahead(monkeypatch):
    source = model("a = Exp(x); b = Sin(x); y = a + b @ W", x="float32[64, 256]", W=WEIGHTS["W"])
    orders = {}
    for executor in ("linear", "dataflow"):
        order = orders[executor] = []
        fakes = [Fake(n, before=lambda *_, n=n, order=order: order.append(n)) for n in "abc"]
        install(monkeypatch, *fakes)
        pin = {"a": "a", "b": "b", "MatMul": "b", "y": "c"}
        plait.load(source, pin=pin, executor=executor)(noise(64, 256))
    assert orders == {"linear": ["a", "b", "c"], "dataflow": ["b", "a", "c"]}


def test_parallel_runs_independent_branches_at_the_same_time(monkeypatch):
    meeting = threading.Barrier(2, timeout=PATIENCE)
    install(monkeypatch, Fake("f", before=lambda c, _: has("MatMul")(c) and meeting.wait()))
    x = noise(5, 256)
    assert_agree([plait.load(FORK, backends=["f"], executor="parallel")(x)], [fork_of(x)])


def test_the_first_error_cancels_the_other_branch_and_waits_for_it(monkeypatch):
    started, ended = threading.Event(), []

    def before(cluster, context):
        if has("Sin")(cluster):
            assert started.wait(PATIENCE)
            raise RuntimeError("the first")
        started.set()
        try:
            until_cancelled(context)
        except plait.DeadlineError:
            ended.append(cluster)
            raise

    install(monkeypatch, Fake("f", before=before))
    with pytest.raises(plait.BackendError, match="the first"):
        plait.load(FORK, backends=["f"], executor="parallel")(noise(5, 256))
    assert len(ended) == 1


def test_a_timeout_and_ctrl_c_stop_every_branch(monkeypatch):
    running = []

    def before(cluster, context):
        running.append(cluster)
        try:
            until_cancelled(context)
        finally:
            running.remove(cluster)

    install(monkeypatch, Fake("f", before=before))
    loaded = plait.load(FORK, backends=["f"], executor="parallel")
    with pytest.raises(plait.DeadlineError, match="timeout"):
        loaded.run({"x": noise(5, 256)}, timeout=0.05)
    assert not running
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        loaded(noise(5, 256))
    assert not running


@pytest.mark.parametrize("executor", EXECUTORS)
def test_overlapping_calls_keep_their_own_tensors(executor):
    loaded = plait.load(FORK, pin={"Tanh": "reference", "Sin": "reference"}, executor=executor)
    inputs = [noise(1 + i % 5, 256, seed=i) for i in range(200)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(loaded, inputs))
    assert_agree(results, map(fork_of, inputs))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_tensors_between_clusters_reuse_memory(executor):
    text = "y = " + "Sin(Exp(" * 10 + "x" + "))" * 10
    loaded = plait.load(model(text, x="float32[1024]"), pin={"Sin": "reference"}, executor=executor)
    report = loaded.explain({"x": noise(1024)}).to_dict()
    assert (len(report["clusters"]), report["arena_bytes"]) == (20, 2 * 4096)


@pytest.mark.parametrize(("far", "expected"), [(True, "parallel"), (False, "linear")])
def test_by_default_only_work_on_another_device_overlaps(monkeypatch, far, expected):
    install(monkeypatch, Fake("f", device=Remote()) if far else Fake("f"))
    loaded = plait.load(model("y = Exp(x); y2 = Sin(x)", x="float32[4]"), pin={"Sin": "f"})
    assert loaded.explain({"x": noise(4)}).to_dict()["executor"] == expected
