"""How BERT and its relatives differ: mostly in the names of their settings and tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from plait.frontends.architectures.config import Head, Settings, class_name
from plait.support.errors import ModelError, UnsupportedError

# By their names in transformers.
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
ACTIVATIONS = {"gelu_python": "gelu", "swish": "silu"} | dict.fromkeys(_TANH_GELUS, "tanh_gelu")
ACTIVATIONS |= {name: name for name in ("gelu", "relu", "silu", "tanh")}
HEADS = (Head.NONE, Head.SEQUENCE, Head.TOKEN, Head.SPAN)
_OF_DECODERS = "is_decoder is_causal causal_mask is_encoder_decoder add_cross_attention".split()  # noqa: SIM905
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Names:
    """Of the modules in a checkpoint, after the `prefix` that a model with a head gives them."""

    prefix: str = "bert."
    words: str = "embeddings.word_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    layer: str = "encoder.layer.{}."
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp_in: str = "intermediate.dense"
    mlp_out: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    head: str = "pooler.dense"
    sequence_logits: str = "classifier"
    span_logits: str = "qa_outputs"
    # Those of pretraining.
    unused: tuple[str, ...] = ("pooler.", "cls.")


class Layer(NamedTuple):
    window: int | None = None  # How many tokens on either side a token sees.
    rope_theta: float | None = None


@dataclass(frozen=True)
class Architecture:
    names: Names
    vocabulary: int
    width: int
    heads: int
    mlp_width: int
    layers: tuple[Layer, ...]
    activation: str
    epsilon: float = 1e-12
    positions: int = 0  # The rows of its table of learned positions.
    padding_id: int | None = None  # If positions count the other tokens, from just past this id.
    token_types: int = 0
    takes_token_types: bool = False  # Otherwise all are of type zero.
    relative_buckets: int = 0
    is_pre_norm: bool = False
    is_gated: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    head_bias: bool = True
    head_activation: str = "tanh"
    head_norm: str | None = None  # With one, the head also serves tokens and spans.
    pools_by_mean: bool = False  # Otherwise a sequence is classified by its first token.


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    settings = Settings(config)
    # First, since it is the cause of whatever other settings are unknown.
    settings.refuse_remote_code()
    for key in _OF_DECODERS:
        settings.choice(key, False)
    settings.choice("pruned_heads", {})
    found = FAMILIES[config["model_type"]](settings)
    # Converters leave these behind. Any other value would mean a projection of the embeddings.
    for key in "embedding_size", "emb_size":
        settings.choice(key, found.width)
    settings.refuse_unread()
    # Rotary positions turn a head's features in pairs.
    if found.width % (found.heads * (2 if found.layers[0].rope_theta else 1)):
        raise ModelError(
            f"config.json has {found.heads} heads, which do not fit a width of {found.width}"
        )
    return found


def is_decoder(config: Mapping[str, Any]) -> bool:
    return (class_name(config) or "").endswith("ForCausalLM")


def is_native(config: Mapping[str, Any]) -> bool:
    """Whether Plait's own encoder is all of this model."""
    try:
        return (
            config["model_type"] in FAMILIES
            and Head.of(config) in HEADS
            and bool(architecture_of(config))
        )
    except UnsupportedError:
        return False


def _activation(settings: Settings, key: str) -> str:
    return ACTIVATIONS[settings.choice(key, "gelu", ACTIVATIONS)]


def layer_count(settings: Settings, key: str, default: int) -> int:
    if (count := settings.count(key, default)) > 1000:
        raise ModelError(f"config.json sets {key} to {count}, and the limit is 1,000")
    return count


def _post_norm(s: Settings, names: Names, vocabulary: int) -> Architecture:
    s.choice("position_embedding_type", "absolute")
    return Architecture(
        names,
        vocabulary=s.count("vocab_size", vocabulary),
        width=s.count("hidden_size", 768),
        heads=s.count("num_attention_heads", 12),
        mlp_width=s.count("intermediate_size", 3072),
        layers=(Layer(),) * layer_count(s, "num_hidden_layers", 12),
        activation=_activation(s, "hidden_act"),
        epsilon=s.number("layer_norm_eps", 1e-12),
        positions=s.count("max_position_embeddings", 512),
    )


def _bert(s: Settings) -> Architecture:
    types = s.count("type_vocab_size", 2)
    return replace(_post_norm(s, Names(), 30522), token_types=types, takes_token_types=True)


_ROBERTA = Names(
    prefix="roberta.",
    head="classifier.dense",
    sequence_logits="classifier.out_proj",
    unused=("pooler.", "lm_head."),
)


def _roberta(s: Settings, vocabulary: int = 50265) -> Architecture:
    types, padding = s.count("type_vocab_size", 2), s.count("pad_token_id", 1, least=0)
    return replace(_post_norm(s, _ROBERTA, vocabulary), token_types=types, padding_id=padding)


def _mpnet(s: Settings) -> Architecture:
    names = replace(
        _ROBERTA,
        prefix="mpnet.",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    buckets = s.choice("relative_attention_num_buckets", 32)
    return replace(_post_norm(s, names, 30527), padding_id=1, relative_buckets=buckets)


def _distilbert(s: Settings) -> Architecture:
    names = Names(
        prefix="distilbert.",
        layer="transformer.layer.{}.",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_in="ffn.lin1",
        mlp_out="ffn.lin2",
        mlp_norm="output_layer_norm",
        head="pre_classifier",
        unused=("vocab_",),
    )
    # transformers also takes BERT's names for three of the sizes, and prefers them.
    return Architecture(
        names,
        vocabulary=s.count("vocab_size", 30522),
        width=s.count("hidden_size", s.count("dim", 768)),
        heads=s.count("num_attention_heads", s.count("n_heads", 12)),
        mlp_width=s.count("hidden_dim", 3072),
        layers=(Layer(),) * layer_count(s, "num_hidden_layers", layer_count(s, "n_layers", 6)),
        activation=_activation(s, "activation"),
        positions=s.count("max_position_embeddings", 512),
        head_activation="relu",
    )


def _modernbert(s: Settings) -> Architecture:
    names = Names(
        prefix="model.",
        words="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        layer="layers.{}.",
        qkv=("attn.Wqkv",),
        attention_out="attn.Wo",
        attention_norm="attn_norm",
        mlp_in="mlp.Wi",
        mlp_out="mlp.Wo",
        mlp_norm="mlp_norm",
        head="head.dense",
        span_logits="classifier",
        unused=("head.", "decoder."),
    )
    # Its published files have these, which its code does not read.
    for key in "position_embedding_type", "layer_norm_eps", "max_position_embeddings":
        s.take(key)
    return Architecture(
        names,
        vocabulary=s.count("vocab_size", 50368),
        width=s.count("hidden_size", 768),
        heads=s.count("num_attention_heads", 12),
        mlp_width=s.count("intermediate_size", 1152),
        layers=_alternating_layers(s),
        activation=_activation(s, "hidden_activation"),
        epsilon=s.number("norm_eps", 1e-5),
        is_pre_norm=True,
        is_gated=True,
        attention_bias=s.flag("attention_bias"),
        mlp_bias=s.flag("mlp_bias"),
        norm_bias=s.flag("norm_bias"),
        head_bias=s.flag("classifier_bias"),
        head_activation=_activation(s, "classifier_activation"),
        head_norm="head.norm",
        pools_by_mean=s.choice("classifier_pooling", "cls", ["cls", "mean"]) == "mean",
    )


def _alternating_layers(s: Settings) -> tuple[Layer, ...]:
    """Older files give a period and two angles, where newer ones list the kinds of layer."""
    rope = s.section("rope_parameters")

    def theta(kind: str, key: str, default: float) -> float:
        own = rope.section(kind)
        own.choice("rope_type", "default")
        found = own.number("rope_theta", s.number(key, default))
        own.refuse_unread()
        return found

    window = s.count("local_attention", 128) // 2
    far = theta(_FULL, "global_rope_theta", 160_000)
    # In the releases that wrote a null here, it meant the same angle in all layers.
    near = theta(_SLIDING, "local_rope_theta", far if "local_rope_theta" in s.nulls else 10_000)
    kinds = {_FULL: Layer(None, far), _SLIDING: Layer(window, near)}
    rope.refuse_unread()
    count = layer_count(s, "num_hidden_layers", 22)
    period = s.count("global_attn_every_n_layers", 3)
    slides = sliding_layers(s, [bool(number % period) for number in range(count)])
    return tuple(kinds[_SLIDING if each else _FULL] for each in slides)


def sliding_layers(s: Settings, usual: list[bool]) -> list[bool]:
    """Whether each layer has a sliding window: as `layer_types` lists, or else as is `usual`."""
    kinds = [_FULL, _SLIDING]
    listed = s.take("layer_types", [kinds[each] for each in usual])
    if (
        not isinstance(listed, list)
        or len(listed) != len(usual)
        or any(x not in kinds for x in listed)
    ):
        raise ModelError(f"layer_types in config.json must list {len(usual)} of {kinds}")
    return [each == _SLIDING for each in listed]


FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "bert": _bert,
    "distilbert": _distilbert,
    "roberta": _roberta,
    "camembert": lambda s: _roberta(s, 30522),
    "xlm-roberta": lambda s: _roberta(s, 30522),
    "mpnet": _mpnet,
    "modernbert": _modernbert,
}
