"""Formulas for sizes stay small, and the rewrites' sweeps few, however many layers there are."""

import pytest

import plait
from plait import passes
from plait.frontends.onnx import import_model
from plait.ir import source as sources
from plait.passes.rewrite import _Sweep
from tests.models import assert_agree, model, noise, run_onnxruntime


@pytest.mark.parametrize(
    "layer",
    [
        "Relu(Slice({}, [1], [-1], [2]))",
        "Slice({}, [-300], [400], [2])",
        "Conv({}, W, strides=[2], auto_pad='SAME_UPPER')",
        "MaxPool({}, kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1)",
    ],
)
def test_forty_layers(layer):
    lines = [f"u{i + 1} = {layer.format(f'u{i}')}" for i in range(40)]
    source = model("; ".join([*lines, "y = Neg(u40)"]), u0="float32[1, 1, n]", W=noise(1, 1, 3))
    loaded, feeds = plait.load(source, backends=["reference"]), {"u0": noise(1, 1, 200)}
    assert len(str(loaded.outputs[0].shape)) < 500
    assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))


@pytest.mark.parametrize("layer", ["{0} + Transpose({0}, perm=[0, 2, 3, 1])", "{0} * S + S"])
def test_more_layers_need_no_more_sweeps(layer, monkeypatch):
    sweeps, run = [], _Sweep.run
    monkeypatch.setattr(_Sweep, "run", lambda sweep: sweeps.append(sweep) or run(sweep))
    lines = [f"u{i + 1} = {layer.format(f'u{i}')}" for i in range(20)]
    text = "; ".join(["u0 = Conv(x, W)", *lines, "y = Neg(u20)"])
    source = model(text, x="float32[1, 1, 65, 65]", W=noise(65, 1, 1, 1), S=noise(65, 1, 1))
    passes.with_norms_absorbed(import_model(source).graph)
    assert len(sweeps) == 2


def test_the_names_of_a_run_that_merges_are_not_copied_at_each_step(monkeypatch):
    lines = [f"u{i + 1} = Reshape(u{i}, [{2 + i % 2}, -1])" for i in range(100)]
    graph = import_model(model("; ".join([*lines, "y = Neg(u100)"]), u0="float32[6]")).graph
    copied, merge = [], sources.merge
    monkeypatch.setattr(sources, "merge", lambda *groups: copied.extend(groups) or merge(*groups))
    reshape, _ = passes.simplified(graph).nodes
    assert [source.name for source in reshape.sources] == [f"u{i + 1}" for i in range(100)]
    assert 100 <= sum(map(len, copied)) < 1000
