"""Whole networks against eager PyTorch, and the kernels that they come to."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
import transformers as tf

import plait
from plait.tools.bench.agreement import relative_error
from tests.models import model, noise

BOUNDS = {"f32": 1e-4, "f16": 1e-2, "bf16": 4e-2}
SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}


class _First(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return self.model(x, **({} if mask is None else {"attention_mask": mask}))[0]


def _text():
    return torch.randint(99, (3, 11)), (torch.arange(11) < torch.tensor([[11], [4], [7]])).long()


NETWORKS = {
    "resnet": lambda: (
        tf.ResNetForImageClassification(
            tf.ResNetConfig(depths=[2, 1], embedding_size=16, hidden_sizes=[32, 64], num_labels=16)
        ),
        (torch.randn(3, 3, 32, 32),),
    ),
    "bert": lambda: (tf.BertModel(tf.BertConfig(**SMALL, intermediate_size=96)), _text()),
    "gpt2": lambda: (
        tf.GPT2Model(tf.GPT2Config(n_layer=1, n_embd=64, n_head=4, use_cache=False)),
        _text(),
    ),
}


@cache
def exported(name, dtype=torch.float32):
    torch.manual_seed(0)
    model, inputs = NETWORKS[name]()
    model = _First(model).eval()
    with torch.no_grad():
        # Biases start at zero, which would hide a wrong epilogue.
        for parameter in (p for p in model.parameters() if p.ndim == 1):
            parameter += 0.2 * torch.randn_like(parameter)
        expected = model(*inputs).numpy()
    inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(model.to(dtype), inputs, dynamic_shapes=[batch] * len(inputs))
    return program, [x.numpy() for x in inputs], expected


def load(name, precision="f32", dtype=torch.float32):
    program, inputs, expected = exported(name, dtype)
    model = plait.load(program, backends=["cuda"], strict=True, precision=precision)
    return model, {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}, expected


def kernels(model, feeds):
    return Counter(row["kernel"] for row in model.profile(feeds).to_dict()["kernels"])


@pytest.mark.long
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("name", NETWORKS)
def test_agrees_before_and_after_capture(gpu, name, precision):
    model, feeds, expected = load(name, precision)
    for rows in ([0, 1, 2], [1], [2, 0, 1], [1, 2, 0], [0, 0, 2]):
        found = model(**{key: x[rows] for key, x in feeds.items()})
        assert found.dtype == np.float32
        assert relative_error(found, expected[rows]) < BOUNDS[precision]


@pytest.mark.long
@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_a_float16_model_multiplies_in_float16(gpu, name):
    model, feeds, expected = load(name, dtype=torch.float16)
    assert relative_error(model(**feeds), expected) < BOUNDS["f16"]
    assert kernels(model, feeds)["attention"] == (name == "bert") * 2


def test_a_residual_block_is_cudnn_alone(gpu):
    model, feeds, _ = load("resnet", "f16")
    # The others round the image, pool twice, and widen the result.
    assert kernels(model, feeds) == {
        "convolution": 12,
        "matmul": 1,
        "rows": 2,
        "elementwise": 1,
        "copy": 1,
    }


def test_a_transformer_layer_is_nine_steps(gpu):
    model, feeds, _ = load("bert", "f16")
    found = kernels(model, feeds)
    # Q, K and V are one product, and each residual add is in the kernel of its norm.
    assert (found["matmul"], found["attention"], found["copy"]) == (8, 2, 0)
    assert found.total() <= 2 * 9 + 8  # The rest embed the tokens and make the mask.


def test_a_norm_loads_and_stores_whole_vectors(simulated):
    weights = {"W": noise(768), "B": noise(768)}
    text = "y = LayerNormalization(x + z, W, B)"
    source = model(text, x="float32[n, 768]", z="float32[n, 768]", **weights)
    plait.load(source, backends=["cuda"], strict=True)(noise(2, 768), noise(2, 768))
    (ptx,) = (job.result() for job in simulated.kernels.values())
    accesses = [line for line in ptx.splitlines() if "ld.global" in line or "st.global" in line]
    assert accesses and all(".v4." in line for line in accesses)
