"""Each decoder against transformers, from its safetensors and from GGUF."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import plait
from plait.tasks import Generator
from tests.tasks.generation.language_models import save_tiny, write_gguf

# Past one page of the KV cache, and one chunk of a prompt.
TOKENS = np.random.default_rng(0).integers(3, 400, 300).tolist()
ORIGINAL = {"original_max_position_embeddings": 64}
FACTORS = {"short_factor": [1, 1.1, 1.5, 2], "long_factor": [1, 2, 4, 8]}
GEMMA = {"head_dim": 32, "sliding_window": 20, "num_hidden_layers": 6, "query_pre_attn_scalar": 32}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


def expected_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def divergence(expected, found):
    p, q = (torch.tensor(x).double().log_softmax(-1) for x in (expected, found))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "llama",
            scaled("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
        ),
        long("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        long("llama", scaled("linear", factor=3.0) | {"num_key_value_heads": 1}),
        long("llama", {"head_dim": 24}),
        long("mistral", {"sliding_window": 270}),
        long("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        long("qwen3", scaled("yarn", factor=4.0, **ORIGINAL) | {"head_dim": 32}),
        ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 20}),
        long("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        long(
            "phi3",
            scaled("longrope", partial_rotary_factor=0.5, **FACTORS)
            | {"original_max_position_embeddings": 400, "sliding_window": 50},
        ),
    ],
)
def test_safetensors(tmp_path, kind, settings):
    model, generator = save_tiny(tmp_path, kind, **settings), Generator(tmp_path, strict=True)
    np.testing.assert_allclose(generator.logits(TOKENS), expected_logits(model), atol=1e-4, rtol=0)
    theirs = model.generate(torch.tensor([TOKENS[:250]]), max_new_tokens=12)[0, 250:].tolist()
    assert generator.generate(TOKENS[:250], max_tokens=12).tokens == theirs


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        long("qwen2", {}),
        long("qwen3", {"head_dim": 32}),
        long("gemma3_text", GEMMA),
        long("phi3", {}),
    ],
)
def test_gguf(tmp_path, kind, settings):
    expected = expected_logits(save_tiny(tmp_path, kind, **settings))
    found = Generator(write_gguf(tmp_path, tmp_path / "model.gguf"), strict=True).logits(TOKENS)
    # Its KV cache is float16.
    assert np.abs(found - expected).max() < 0.02
    assert divergence(expected, found) < 1e-5


@pytest.mark.long
def test_quantised_weights_and_other_backends(tmp_path):
    expected = expected_logits(save_tiny(tmp_path, tie_word_embeddings=True))
    path = write_gguf(tmp_path, tmp_path / "model.gguf", "Q8_0")
    stored, at_load, four = (
        divergence(expected, each.logits(TOKENS))
        for each in (Generator(path), *(Generator(tmp_path, precision=p) for p in ("int8", "int4")))
    )
    assert 0 < at_load < 1.2 * stored < 2e-3 < four < 0.15
    for backend in "reference", "onnxruntime":
        with pytest.warns(match="reference") if backend != "reference" else nullcontext():
            other = Generator(tmp_path, backends=[backend])
        found = other.logits(TOKENS[:20])
        np.testing.assert_allclose(found, expected[:20], atol=1e-4)
        assert other.generate(TOKENS[:5], max_tokens=2).tokens[0] == expected[4].argmax()


def test_what_is_not_understood_is_refused(tmp_path):
    save_tiny(tmp_path)
    path = write_gguf(
        tmp_path, tmp_path / "a.gguf", edit=lambda w: w.add_final_logit_softcapping(30)
    )
    with pytest.raises(plait.UnsupportedError, match="final_logit_softcapping"):
        Generator(path)
    with pytest.raises(plait.UnsupportedError, match="is MXFP4"):
        Generator(write_gguf(tmp_path, tmp_path / "b.gguf", "MXFP4"))
    with pytest.raises(plait.UnsupportedError, match="splits by 'bloom'"):
        Generator(write_gguf(tmp_path, tmp_path / "c.gguf", rule="bloom"))
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in [
        (scaled("dynamic", factor=2.0), "dynamic"),
        ({"num_hidden_layers": 1}, "no place"),
        ({"intermediate_size": 64}, "call for"),
        ({"model_type": "gpt2"}, "generates with"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised by gptq"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(plait.PlaitError, match=message):
            Generator(tmp_path)


def test_settings_that_real_files_have(tmp_path):
    from plait.frontends.architectures.decoders import from_config, from_gguf
    from plait.frontends.weights.gguf import Gguf

    def edit(writer):
        for key, value in ("factor", 4.0), ("yarn_beta_fast", 8.0), ("yarn_beta_slow", 2.0):
            writer.add_float32(f"llama.rope.scaling.{key}", value)
        writer.add_string("llama.rope.scaling.type", "yarn")

    turns = {"beta_fast": 8.0, "beta_slow": 2.0, "original_max_position_embeddings": 600}
    save_tiny(tmp_path, **scaled("yarn", factor=4.0, **turns))
    config = json.loads((tmp_path / "config.json").read_text())
    file = Gguf(write_gguf(tmp_path, tmp_path / "a.gguf", edit=edit))
    assert from_gguf.design_of(file).layers == from_config.design_of(config).layers
    phi = config | {"model_type": "phi3", "partial_rotary_factor": 0.5, "rope_parameters": None}
    phi |= {"full_attn_mod": 1, "lm_head_bias": False}
    old, new = (phi | {"rope_scaling": {"type": kind, **FACTORS}} for kind in ("su", "longrope"))
    assert from_config.design_of(old) == from_config.design_of(new)


def test_a_damaged_gguf_is_an_error_and_never_a_crash(tmp_path):
    from plait.frontends import import_model
    from plait.frontends.weights.gguf import Gguf
    from plait.tasks.generation.description import describe_gguf

    save_tiny(tmp_path)
    whole = write_gguf(tmp_path, tmp_path / "whole.gguf", "Q4_0").read_bytes()
    header, random = whole.rindex(b".weight") + 40, np.random.default_rng(0)
    for size in 0, 3, 30, header // 2, header, len(whole) - 40:
        (path := tmp_path / f"cut{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(plait.ModelError, match="damaged or truncated"):
            Generator(path)
    refused = 0
    # The settings come first, and the tensors' places last.
    for number, at in enumerate(
        [*random.integers(0, 700, 150), *random.integers(header - 1200, header, 50)]
    ):
        content = bytearray(whole)
        content[at] = random.choice([0, 1, 127, 255])
        (path := tmp_path / f"{number}.gguf").write_bytes(content)
        try:
            describe_gguf(Gguf(path))
            import_model(path)
        except (plait.ModelError, plait.UnsupportedError):
            refused += 1
    assert refused > 100
