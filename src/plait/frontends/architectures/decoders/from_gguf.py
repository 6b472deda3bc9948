"""Llama and its relatives, as a GGUF file describes them. What it leaves out is as in llama.cpp."""

from __future__ import annotations

from dataclasses import replace

from plait.frontends.architectures.config import Settings
from plait.frontends.architectures.decoders import rope
from plait.frontends.architectures.decoders.design import DecoderDesign, DecoderLayer, Rope
from plait.frontends.architectures.families import layer_count
from plait.frontends.weights.gguf import Gguf
from plait.support.errors import ModelError, UnsupportedError

ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma3", "phi3")
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_MOST_FEATURES = 1 << 16
_GEMMA_PERIOD, _GEMMA_27B_LAYERS = 6, 62


def design_of(file: Gguf) -> DecoderDesign:
    if (kind := file.metadata.get("general.architecture")) not in ARCHITECTURES:
        raise UnsupportedError(f"the model is a {kind!r:.40}, and Plait reads {[*ARCHITECTURES]}")
    if "token_embd.weight" not in file:
        raise ModelError("the GGUF file lacks the tensor 'token_embd.weight'")
    own = {
        k.removeprefix(f"{kind}."): v for k, v in file.metadata.items() if k.startswith(f"{kind}.")
    }
    s = Settings(own, "the GGUF file")
    for key in "vocab_size", "rope.scaling.finetuned":
        s.take(key)
    for key, usual in ("expert_count", 0), ("expert_used_count", 0), ("attention.causal", True):
        s.choice(key, usual)
    width, heads = s.count("embedding_length", 0), s.count("attention.head_count", 0)
    size, count = s.count("attention.key_length", width // heads), layer_count(s, "block_count", 0)
    s.choice("attention.value_length", size)
    turned = s.count("rope.dimension_count", size)
    if turned > _MOST_FEATURES:
        raise ModelError(f"the GGUF file has heads of {turned:,} features")
    turning, context = _rope(file, s, turned, s.count("context_length", 0))
    window = s.count("attention.sliding_window", 0, least=0) or None
    design = DecoderDesign(
        vocabulary=file["token_embd.weight"].shape[0],
        width=width,
        heads=heads,
        kv_heads=s.count("attention.head_count_kv", heads),
        head_size=size,
        mlp_width=s.count("feed_forward_length", 0),
        layers=(DecoderLayer(turning, window),) * count,
        epsilon=s.number("attention.layer_norm_rms_epsilon", 0),
        attention_scale=size**-0.5,
        context=context,
        normalises_heads=kind in ("qwen3", "gemma3"),
        interleaves=kind == "llama",
    )
    if kind == "gemma3":
        period = s.count("attention.sliding_window_pattern", _GEMMA_PERIOD)
        near = DecoderLayer(rope.plain(s.number("rope.freq_base_swa", 10_000), turned), window)
        slides = (bool(window and (number + 1) % period) for number in range(count))
        design = replace(
            design,
            layers=tuple(near if each else DecoderLayer(turning) for each in slides),
            attention_scale=(width / heads if count == _GEMMA_27B_LAYERS else size) ** -0.5,
            activation="tanh_gelu",
            embedding_scale=width**0.5,
            normalises_results=True,
        )
    s.refuse_unread()
    return design


def _rope(file: Gguf, s: Settings, features: int, context: int) -> tuple[Rope, int]:
    """With its context. LongRoPE keeps to its short factors, and so to the original context."""
    found = rope.plain(theta := s.number("rope.freq_base", 10_000), features)
    original = s.count("rope.scaling.original_context_length", context)
    kind = s.choice("rope.scaling.type", "linear", ["none", "linear", "yarn", "longrope"])
    factor = s.number("rope.scaling.factor", s.number("rope.scale_linear", 1))
    if kind == "linear":
        found = rope.slowed(found, factor)
    elif kind == "yarn" and theta > 1:
        s.choice("rope.scaling.yarn_truncate", True)
        s.choice("rope.scaling.yarn_ext_factor", 1)
        slow = s.number("rope.scaling.yarn_beta_slow", 1)
        fast = s.number("rope.scaling.yarn_beta_fast", 32)
        found = rope.yarn(found, theta, factor, original, slow, fast)
    if name := next((name for name in ROPE_TENSORS[:2] if name in file), None):
        found = rope.slowed(found, file[name].stored.ravel().tolist(), found.magnitude)
    magnitude = found.magnitude * s.number("rope.scaling.attn_factor", 1)
    return found._replace(magnitude=magnitude), original if name == ROPE_TENSORS[1] else context
