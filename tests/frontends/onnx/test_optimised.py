"""A tiny BERT, after ONNX Runtime's transformer optimiser has fused it."""

import warnings

import pytest
import torch
from onnxruntime.transformers import optimizer

import plait
from benchmarks import zoo
from tests.frontends.onnx.test_exported import ENCODER, bert, enliven, feeds_for
from tests.models import assert_agree, run_onnxruntime


@pytest.fixture(scope="module")
def optimised(tmp_path_factory):
    torch.manual_seed(0)
    model, path = bert("eager"), tmp_path_factory.mktemp("optimised") / "model.onnx"
    enliven(model, takes_images=False)
    sizes = ENCODER["num_attention_heads"], ENCODER["hidden_size"]
    with warnings.catch_warnings(action="ignore"):
        zoo.export_text_model(model, path, dynamo=False, opset_version=14)
        return optimizer.optimize_model(str(path), "bert", *sizes, opt_level=0).model


def test_results_agree_with_onnxruntime(optimised, backend):
    fused = {node.op_type for node in optimised.graph.node if node.domain == "com.microsoft"}
    assert fused >= {"Attention", "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"}
    model = plait.load(optimised, backends=[backend], strict=True)
    for batch, length in [(1, 1), (1, 70), (3, 19)]:
        feeds = feeds_for(model, batch, length)
        assert_agree(model.run(feeds).values(), run_onnxruntime(optimised, feeds))
    assert model(**feeds_for(model, 0)).shape == (0, 19, ENCODER["hidden_size"])
