"""Llama and its relatives, as transformers describes them and names their tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from plait.frontends.architectures.config import Settings
from plait.frontends.architectures.decoders import rope
from plait.frontends.architectures.decoders.design import DecoderDesign, DecoderLayer, Rope
from plait.frontends.architectures.families import ACTIVATIONS, layer_count, sliding_layers
from plait.support.errors import UnsupportedError

_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_up_proj": "ffn_up",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_GEMMA_MODULES = _MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_TENSOR = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")
# The tensors themselves tell of biases. The others have no effect.
_UNREAD = """attention_bias mlp_bias pretraining_tp is_llama_config cache_implementation use_mrope
resid_pdrop embd_pdrop interpolate_factor lm_head_bias ffn_dropout hidden_dropout"""
# The defaults of transformers, where they are not Llama's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "phi3": {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    "gemma3_text": {"num_key_value_heads": 4, "sliding_window": 4096, "head_dim": 256},
}


def design_of(config: Mapping[str, Any]) -> DecoderDesign:
    if (kind := config["model_type"]) not in FAMILIES:
        raise UnsupportedError(f"the model is a {kind!r}, and Plait generates with {[*FAMILIES]}")
    s = Settings(_DEFAULTS.get(kind, {}) | dict(config))
    s.refuse_remote_code() if kind != "phi3" else s.take("auto_map")
    _refuse_quantised(s)
    s.choice("rope_interleaved", False)
    s.choice("full_attn_mod", 1)
    for key in _UNREAD.split():
        s.take(key)
    width, heads = s.count("hidden_size", 0), s.count("num_attention_heads", 0)
    size = s.count("head_dim", width // heads)
    design = DecoderDesign(
        vocabulary=s.count("vocab_size", 0),
        width=width,
        heads=heads,
        kv_heads=s.count("num_key_value_heads", heads),
        head_size=size,
        mlp_width=s.count("intermediate_size", 0),
        layers=(),
        epsilon=s.number("rms_norm_eps", 1e-6),
        attention_scale=size**-0.5,
        context=s.count("max_position_embeddings", 0),
        activation=ACTIVATIONS[s.choice("hidden_act", "silu", ACTIVATIONS)],
        ties_embeddings=s.choice("tie_word_embeddings", kind == "gemma3_text", [False, True]),
    )
    design = FAMILIES[kind](s, design, layer_count(s, "num_hidden_layers", 0))
    s.refuse_unread()
    return design


def gguf_name(name: str, config: Mapping[str, Any]) -> str:
    """A name that has no counterpart stays, and is refused later."""
    modules = _GEMMA_MODULES if config["model_type"] == "gemma3_text" else _MODULES
    if not (match := _TENSOR.fullmatch(name)) or match[2] not in modules:
        return name
    return f"blk.{match[1]}." * bool(match[1]) + f"{modules[match[2]]}.{match[3]}"


def _refuse_quantised(s: Settings) -> None:
    for key in "quantization_config", "quantization":
        if key in s:
            method = s.section(key).take("quant_method", "another library")
            raise UnsupportedError(
                f"the weights are quantised by {method!s:.40}, which Plait does not read: give it "
                'a GGUF file, or the float model with `precision="int4"` or `precision="int8"`'
            )


def _llama(
    s: Settings, design: DecoderDesign, count: int, window: int | None = None
) -> DecoderDesign:
    turning, context = _rope(s, _rope_settings(s), design, s.number("rope_theta", 10_000))
    return replace(design, layers=(DecoderLayer(turning, window),) * count, context=context)


def _windowed(s: Settings, design: DecoderDesign, count: int) -> DecoderDesign:
    return _llama(s, design, count, _window(s))


def _qwen2(s: Settings, design: DecoderDesign, count: int) -> DecoderDesign:
    window, first = _window(s), s.count("max_window_layers", 28, least=0)
    window = window if s.flag("use_sliding_window") else None
    slides = sliding_layers(s, [bool(window) and number >= first for number in range(count)])
    design = _llama(s, design, count)
    layers = (
        x._replace(window=window) if y else x for x, y in zip(design.layers, slides, strict=True)
    )
    return replace(design, layers=tuple(layers))


def _qwen3(s: Settings, design: DecoderDesign, count: int) -> DecoderDesign:
    return replace(_qwen2(s, design, count), normalises_heads=True)


def _gemma3(s: Settings, design: DecoderDesign, count: int) -> DecoderDesign:
    s.choice("use_bidirectional_attention", False)
    by_kind, period = s.section("rope_parameters"), s.count("sliding_window_pattern", 6)
    own = (
        by_kind.section("full_attention") if "rope_scaling" not in s else s.section("rope_scaling")
    )
    far, _ = _rope(s, own, design, s.number("rope_theta", 1e6))
    near, _ = _rope(
        s, by_kind.section("sliding_attention"), design, s.number("rope_local_base_freq", 1e4)
    )
    by_kind.refuse_unread()
    kinds = DecoderLayer(far), DecoderLayer(near, _window(s))
    slides = sliding_layers(s, [bool((number + 1) % period) for number in range(count)])
    return replace(
        design,
        layers=tuple(kinds[each] for each in slides),
        attention_scale=s.number("query_pre_attn_scalar", 256) ** -0.5,
        activation=ACTIVATIONS[s.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)],
        embedding_scale=design.width**0.5,
        normalises_heads=True,
        normalises_results=True,
    )


def _window(s: Settings) -> int | None:
    return s.count("sliding_window", 0) if "sliding_window" in s else None


def _rope_settings(s: Settings) -> Settings:
    return s.section("rope_scaling" if "rope_scaling" in s else "rope_parameters")


def _rope(s: Settings, own: Settings, design: DecoderDesign, theta: float) -> tuple[Rope, int]:
    """With its context. LongRoPE keeps to its short factors, and so to the original context."""
    theta, context = own.number("rope_theta", theta), design.context
    share = own.number("partial_rotary_factor", s.number("partial_rotary_factor", 1))
    found = rope.plain(theta, int(design.head_size * share))
    key = "original_max_position_embeddings"
    original = s.count(key, own.count(key, context))
    kinds = "default", "linear", "llama3", "yarn", "longrope", "su"
    kind = own.choice("rope_type", own.take("type", "default"), kinds)
    kind = "longrope" if kind == "su" else kind  # Its name in the first Phi-3.
    factor = 1.0 if kind == "default" else own.number("factor", context / original)
    if kind == "linear":
        found = rope.slowed(found, factor)
    elif kind == "llama3":
        turns = own.number("low_freq_factor", 1), own.number("high_freq_factor", 4)
        found = rope.llama3(found, factor, original, *turns)
    elif kind == "yarn":
        own.take("finetuned")
        own.choice("truncate", True)
        turns = own.number("beta_slow", 1), own.number("beta_fast", 32)
        found = rope.yarn(found, theta, factor, original, *turns)
    elif kind == "longrope":
        own.take("long_factor")
        magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
        found, context = rope.slowed(found, own.take("short_factor"), magnitude), original
    if kind in ("yarn", "longrope"):
        found = found._replace(magnitude=own.number("attention_factor", found.magnitude))
    own.refuse_unread()
    return found, context


FAMILIES: dict[str, Callable[[Settings, DecoderDesign, int], DecoderDesign]] = {
    "llama": _llama,
    "mistral": _windowed,
    "phi3": _windowed,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma3_text": _gemma3,
}
