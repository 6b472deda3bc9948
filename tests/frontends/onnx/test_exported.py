"""Tiny copies of real architectures, through both of PyTorch's exporters."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import plait
from benchmarks import zoo
from plait.frontends.onnx import import_model
from tests.models import noise, run_onnxruntime
from tests.passes.harness import optimise

ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
IMAGE_SIZE = 32


def bert(attention, activation="gelu"):
    options = {"attn_implementation": attention, "hidden_act": activation, "vocab_size": 50}
    return transformers.BertModel(transformers.BertConfig(**ENCODER, **options))


class DistilBert(torch.nn.Module):
    """Takes the same inputs as BERT."""

    def __init__(self):
        super().__init__()
        sizes = {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 48, "vocab_size": 50}
        self.model = transformers.DistilBertModel(transformers.DistilBertConfig(**sizes))

    def forward(self, token_type_ids, **inputs):
        return self.model(**inputs)


def vit():
    config = transformers.ViTConfig(**ENCODER, image_size=IMAGE_SIZE, patch_size=8, num_labels=10)
    return transformers.ViTForImageClassification(config)


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 10}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def mobilenet():
    config = transformers.MobileNetV2Config(depth_multiplier=0.25, num_labels=10)
    model = transformers.MobileNetV2ForImageClassification(config)
    # A block that keeps its input's shape can go, and the export is the quicker for it.
    blocks = model.mobilenet_v2.layer
    model.mobilenet_v2.layer = torch.nn.ModuleList(
        block for i, block in enumerate(blocks) if i < 2 or not block.use_residual
    )
    return model


TRANSFORMER = {"Attention": 1, "Gelu": 1, "LayerNorm": 3, "Softmax": 0, "ReduceMean": 0}
# Batch norm leaves no product behind, and padding no copy.
CONVOLUTIONAL = {"Mul": 0, "Pad": 0}
ARCHITECTURES = {
    "bert-eager": (lambda: bert("eager", "gelu_new"), zoo.export_text_model, TRANSFORMER),
    "bert-sdpa": (lambda: bert("sdpa"), zoo.export_text_model, TRANSFORMER),
    "distilbert": (DistilBert, zoo.export_text_model, TRANSFORMER),
    "vit": (vit, zoo.export_image_model, TRANSFORMER),
    "resnet": (resnet, zoo.export_image_model, CONVOLUTIONAL),
    "mobilenet": (mobilenet, zoo.export_image_model, CONVOLUTIONAL),
}
# Before opset 17, layer norm is spelled out. Without folding, so is the work on the weights.
EXPORTERS = {
    "dynamo": {"dynamo": True},
    "torchscript": {"dynamo": False, "opset_version": 14, "do_constant_folding": False},
}


def enliven(model, takes_images):
    """Initial weights give uniform attention and vanishing activations, which hide mistakes."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
            else:
                weight.normal_(std=weight[0].numel() ** -0.5)
        if takes_images:
            for module in model.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 1.0
            model.train()(torch.randn(32, 3, IMAGE_SIZE, IMAGE_SIZE))


@pytest.fixture(scope="module", params=[f"{a} {e}" for a in ARCHITECTURES for e in EXPORTERS])
def exported(request, tmp_path_factory):
    architecture, exporter = request.param.split()
    build, export, counts = ARCHITECTURES[architecture]
    takes_images = export is zoo.export_image_model
    torch.manual_seed(0)
    model, path = build(), tmp_path_factory.mktemp("exported") / "model.onnx"
    enliven(model, takes_images)
    with warnings.catch_warnings(action="ignore"):
        export(model, path, **EXPORTERS[exporter], **({"size": IMAGE_SIZE} if takes_images else {}))
    return path, counts


def feeds_for(model, batch, length=19):
    ids = np.random.default_rng(0).integers(0, 50, (batch, length))
    # A whole row, a padded one, and one that is all padding.
    mask = np.arange(length) < np.array([length, length // 2, 0])[:batch, None]
    feeds = {
        "input_ids": ids,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": ids % 2,
        "pixel_values": noise(batch, 3, IMAGE_SIZE, IMAGE_SIZE),
    }
    return {spec.name: feeds[spec.name] for spec in model.inputs}


@pytest.mark.long
def test_composites_are_recognised(exported):
    path, counts = exported
    found = Counter(node.op.name for node in optimise(import_model(path).graph).nodes)
    assert {name: found[name] for name in counts} == counts


@pytest.mark.long
def test_results_agree_with_onnxruntime(exported, backend):
    path, _ = exported
    model = plait.load(path, backends=[backend], strict=True)
    for batch, length in [(1, 1), (1, 70), (3, 19)]:
        feeds = feeds_for(model, batch, length)
        found, (expected,) = model(**feeds), run_onnxruntime(path, feeds)
        assert found.shape == expected.shape
        for row, wanted in zip(found, expected, strict=True):
            assert np.linalg.norm(row - wanted) <= 1e-4 * np.linalg.norm(wanted)
    # The comparison means something only if the results depend on the inputs.
    assert np.linalg.norm(expected[0] - expected[1]) > 0.01 * np.linalg.norm(expected[0])
    assert model(**feeds_for(model, 0)).shape == (0, *expected.shape[1:])
