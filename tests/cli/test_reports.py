"""`plait explain` and `plait profile`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.models import awkwardly_named, model, noise


@pytest.fixture(autouse=True)
def _model(plait):
    source = model("a = x @ W; y = Softmax(a)", x="float32[batch, 8]", W=noise(8, 16))
    onnx.save(source, "model.onnx")


def test_explain_follows_the_flags_and_writes_graphviz(plait):
    printed = plait("explain model.onnx --pin Softmax=reference --shape x=5,8 --json -o plan.dot")
    report = json.loads(printed.out)
    assert report["placement"] == {"a": "cpu", "y": "reference"}
    assert report["clusters"][0]["flops"] == 2 * 5 * 8 * 16
    assert '"1" -> "2"' in Path("plan.dot").read_text()


def test_profile_prints_kernels_and_writes_a_trace(plait):
    printed = plait("profile model.onnx -o trace.json").out
    assert "softmax" in printed and "the roofline of cpu is" in printed
    assert json.loads(Path("trace.json").read_text())["traceEvents"][0]["name"] == "call"


@pytest.mark.parametrize("command", ["explain", "profile"])
def test_a_pin_on_nothing_is_an_error(plait, command):
    assert "closest are 'Softmax'" in plait.error(f"{command} model.onnx --pin softmax=reference")


@pytest.mark.parametrize("command", ["explain", "profile", "verify --against reference"])
def test_no_name_acts_on_the_terminal(plait, command):
    onnx.save(source := awkwardly_named(), "model.onnx")
    np.savez("inputs.npz", **{source.graph.input[0].name: noise(3, 5)})
    printed = plait(command, "model.onnx", "--inputs", "inputs.npz")
    assert r"awkward\x1b[2J\x9b\u202e[/bold]" in printed.out
    assert (printed.out + printed.err).replace("\n", "").isprintable()


def test_made_up_inputs_must_fit_into_memory(plait, monkeypatch):
    monkeypatch.setenv("PLAIT_MEMORY_GB", "0.01")
    assert "they would take 64 MB" in plait.error("explain model.onnx --shape x=1000000,8")
