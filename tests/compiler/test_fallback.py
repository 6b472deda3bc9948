"""Backends that fail: to compile, to be tuned, and to run."""

import warnings

import numpy as np
import pytest

import plait
from plait.backends.cpu import CpuBackend
from plait.backends.cpu.executable import CpuExecutable
from tests.backends.fakes import Fake, has, install
from tests.models import assert_agree, model, noise

SOURCE = model("a = Exp(x); b = Sin(a); y = Cos(b)", x="float32[n, 1024]")
X = noise(3, 1024)
Y = np.cos(np.sin(np.exp(X)))


def broken(*_):
    raise RuntimeError("out of registers")


def load_warned(source, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        loaded = plait.load(source, **options)
    assert {warning.filename for warning in caught} <= {__file__}
    return loaded, [str(warning.message) for warning in caught]


def test_only_the_cluster_that_fails_moves_to_the_next_backend(monkeypatch):
    first = Fake("first", lambda node: node.op.name != "Sin", fails=has("Cos"))
    install(monkeypatch, first)
    loaded, said = load_warned(SOURCE, backends=["first", "cpu"])
    assert said == [
        "'first' failed to compile the node 'y' (Cos): RuntimeError: out of registers. "
        "They run on 'cpu' instead."
    ]
    assert_agree([loaded(X)], [Y])
    explanation = loaded.explain({"x": X})
    assert explanation.placement == {"a": "first", "b": "cpu", "y": "cpu"}
    assert "first: failed to compile: RuntimeError: out of registers" in str(explanation)
    assert len(first.compiled) == 1


def test_the_run_survives_a_cpu_backend_that_cannot_compile(monkeypatch):
    monkeypatch.setattr(CpuBackend, "compile", broken)
    loaded, (said,) = load_warned(SOURCE)
    assert "out of registers" in said
    assert "'reference'" in said
    assert_agree([loaded(X)], [Y])


def test_clusters_that_fail_alike_share_a_warning(monkeypatch):
    install(monkeypatch, Fake("first", lambda node: node.op.name != "Sin", fails=lambda _: True))
    loaded, (said,) = load_warned(SOURCE, backends=["first", "cpu"])
    assert "'a' (Exp), 'y' (Cos)" in said
    assert len(loaded.explain({"x": X}).to_dict()["clusters"]) == 1


def test_a_loop_that_fails_to_compile_runs_on_the_host(monkeypatch):
    compile_ = CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda b, s: broken() if s.jumps else compile_(b, s))
    weights = {"W": noise(1, 3, 2), "R": noise(1, 3, 3)}
    source = model("y = RNN(x, W, R, hidden_size=3)", x="float32[4, 1, 2]", **weights)
    loaded, (said,) = load_warned(source)
    assert "the host" in said
    x = noise(4, 1, 2)
    assert_agree([loaded(x)], [plait.load(source, backends=["reference"])(x)])


def test_under_strict_a_failure_to_compile_is_an_error(monkeypatch):
    install(monkeypatch, Fake("first", fails=has("Cos")))
    with pytest.raises(plait.BackendError, match=r"'first' failed to compile .*'a'.*of registers"):
        plait.load(SOURCE, backends=["first", "cpu"], strict=True)


def test_a_failure_to_tune_leaves_the_plan_as_it_was(monkeypatch):
    monkeypatch.setattr(CpuExecutable, "tune", broken)
    loaded = plait.load(SOURCE)
    with pytest.warns(UserWarning, match="cluster 1 on 'cpu'.* failed to be tuned.*registers"):
        loaded.warmup({"x": X})
    assert_agree([loaded(X)], [Y])
    with pytest.raises(plait.BackendError, match="failed to be tuned"):
        plait.load(SOURCE, strict=True).warmup({"x": X})


@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
def test_an_error_in_a_run_names_the_cluster_and_its_nodes(monkeypatch, executor):
    faults = [broken]
    install(monkeypatch, Fake("flaky", before=lambda *_: faults and faults.pop()()))
    loaded = plait.load(SOURCE, pin={"b": "flaky"}, executor=executor)
    message = r"cluster 2 on 'flaky', with the node 'b' \(Sin\), failed: RuntimeError: out of reg"
    with pytest.raises(plait.BackendError, match=message):
        loaded(X)
    assert_agree([loaded(X)], [Y])


def test_bad_data_names_its_node_and_notes_its_cluster():
    loaded = plait.load(model("y = Gather(x, i)", x="float32[2]", i="int64[1]"))
    with pytest.raises(plait.InputError, match=r"node 'y' \(Gather\)") as caught:
        loaded(noise(2), [2])
    assert caught.value.__notes__ == ["in cluster 1 on 'cpu'"]


def test_a_first_choice_that_takes_nothing_is_reported(monkeypatch):
    install(monkeypatch, Fake("idle", lambda node: False))
    with pytest.warns(UserWarning, match="'idle' takes no node of this model: not to its taste"):
        plait.load(model("y = Exp(x)", x="float32[2]"), backends=["idle", "cpu"])
