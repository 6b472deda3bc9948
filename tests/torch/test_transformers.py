"""Models from transformers, unmodified. They have their real structure, but few layers."""

import re

import pytest
import torch
import transformers as tf

from plait.torch import explain

SMALL = {"hidden_size": 96, "num_hidden_layers": 2, "intermediate_size": 192}
WHISPER = {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}


def tokens(*shape):
    return torch.randint(1000, shape)


def padded_text():
    return {
        "input_ids": tokens(2, 9),
        "attention_mask": (torch.arange(9) < torch.tensor([[9], [4]])).long(),
    }


MODELS = {
    "resnet": lambda: (
        tf.ResNetForImageClassification(tf.ResNetConfig(depths=[2, 1], hidden_sizes=[64, 128])),
        {"pixel_values": torch.randn(2, 3, 64, 64)},
    ),
    "bert": lambda: (tf.BertModel(tf.BertConfig(**SMALL)), padded_text()),
    "vit": lambda: (
        tf.ViTForImageClassification(tf.ViTConfig(**SMALL, image_size=64)),
        {"pixel_values": torch.randn(1, 3, 64, 64)},
    ),
    "whisper": lambda: (
        tf.WhisperForConditionalGeneration(tf.WhisperConfig(**WHISPER)),
        {"input_features": torch.randn(1, 80, 100), "decoder_input_ids": tokens(1, 4)},
    ),
    "gpt2": lambda: (tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=2, n_embd=96)), padded_text()),
}


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_results_agree_and_plait_does_the_arithmetic(name):
    model, inputs = MODELS[name]()
    fast = torch.compile(model.eval(), backend="plait")
    found, expected = fast(**inputs)[0], model(**inputs)[0]
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert explain(fast, **inputs).to_dict()["share"] > 0.95
    # The report cannot see what runs outside the captured graphs.
    with torch.profiler.profile() as profile:
        fast(**inputs)
    names = {event.name for event in profile.events()}
    assert names and not list(filter(re.compile(r"aten::(\w*mm$|.*conv|.*attention)").match, names))


@pytest.mark.long
def test_generate_gives_the_same_tokens_and_does_not_compile_for_each_length():
    config = tf.GPT2Config(n_layer=2, n_embd=96, initializer_range=0.5)
    model, graphs = tf.GPT2LMHeadModel(config).eval(), torch._dynamo.utils.counters["stats"]
    prompt, settings = tokens(1, 5), {"do_sample": False, "max_new_tokens": 24}
    expected, before = model.generate(prompt, **settings), graphs["unique_graphs"]
    model.forward = torch.compile(model.forward, backend="plait", options={"strict": True})
    assert model.generate(prompt, **settings).tolist() == expected.tolist()
    assert len(expected.unique()) > 12
    assert graphs["unique_graphs"] - before == 3
