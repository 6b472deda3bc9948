"""What a model's side files say about its text, as its own libraries read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from plait.loading.hub import NotCachedError
from plait.loading.model_files import Place, check_choices, find_config, interpreting
from plait.support.errors import InputError, ModelError, UnsupportedError, warn

Settings = dict[str, Any]

# Configurations spell "no limit" as a huge number.
UNLIMITED = 10**9
# These count positions from just past the padding id, so their tables have two rows to spare.
_OFFSET_POSITIONS = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
    *("camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet"),
)
# Early releases of sentence-transformers named the file after the architecture.
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_SWITCHES = (
    *("do_lower_case", "strip_accents", "keep_accents", "tokenize_chinese_chars"),
    *("add_prefix_space", "split_by_punct", "split_special_tokens", "legacy"),
)
# What sentence-transformers asks of the tokenizer anyway, or what changes only the padding.
_USUAL_CALL = {"padding", "pad_to_multiple_of", "return_tensors", "max_length"}
_USUAL_CUTS = (("truncation", True), ("truncation", "longest_first"))


@dataclass(frozen=True)
class TextConfig:
    model: Settings  # config.json
    tokenizer: Settings  # tokenizer_config.json, with what other files add to it
    transformer: Settings  # sentence_bert_config.json
    library: Settings = field(default_factory=dict)  # config_sentence_transformers.json

    @property
    def limit(self) -> int | None:
        """The length that the model was tuned for, or else the longest that it can take."""
        if tuned := _length(self.transformer, "max_seq_length"):
            return tuned
        config = self.model
        positions = _length(config, "max_position_embeddings") or _length(config, "n_positions")
        if positions and self.first_position:
            positions -= 2
        key = "model_max_length" if "model_max_length" in self.tokenizer else "max_len"
        return min(filter(None, (positions, _length(self.tokenizer, key))), default=None)

    @property
    def first_position(self) -> int:
        return 2 if self.model.get("model_type") in _OFFSET_POSITIONS else 0

    def named_token(self, key: str) -> str | None:
        token = self.tokenizer.get(key)
        content = token.get("content") if isinstance(token, dict) else token
        return content if isinstance(content, str) else None

    @property
    def prompts(self) -> dict[str, str]:
        with interpreting("config_sentence_transformers.json"):
            listed = self.library.get("prompts") or {}
            if not all(isinstance(text, str | None) for text in listed.values()):
                raise TypeError("each of the prompts must be text")
            return {name: text or "" for name, text in listed.items()}

    def prompt(self, name: str | None) -> str | None:
        """The one of this name, or else the default, if there is one."""
        prompts = self.prompts
        if (chosen := name or self.library.get("default_prompt_name")) is None:
            return None
        if not isinstance(chosen, str) or chosen not in prompts:
            error = InputError if name else ModelError
            raise error(f"the model has no prompt {chosen!r}; it has {list(prompts) or 'none'}")
        return prompts[chosen]


def load_text_config(model: Sequence[Place], beside_tokenizer: Place | None) -> TextConfig:
    """A tokenizer from elsewhere brings its own settings, but the model says where to cut."""
    places = [*model, *filter(None, [beside_tokenizer])]
    tokenizer = _tokenizer_settings([*filter(None, [beside_tokenizer]), *model])
    own = find_config(model, "tokenizer_config.json")
    tokenizer |= {key: own[key] for key in ("model_max_length", "truncation_side") if key in own}
    transformer = next(filter(None, (find_config(places, name) for name in _TRANSFORMER_FILES)), {})
    with interpreting(_TRANSFORMER_FILES[0]):
        arguments = transformer.get("tokenizer_args") or transformer.get("processor_kwargs") or {}
        limit = _call_settings(transformer).get("max_length") or arguments.get("model_max_length")
        tokenizer |= arguments
        check_choices(transformer, ["do_lower_case"], True, False)
    with interpreting("tokenizer_config.json"):
        check_choices(tokenizer, _SWITCHES, True, False)
        check_choices(tokenizer, ["truncation_side", "padding_side"], "left", "right")
    return TextConfig(
        find_config(places, "config.json"),
        tokenizer,
        transformer | ({"max_seq_length": limit} if limit else {}),
        find_config(model, "config_sentence_transformers.json"),
    )


def _tokenizer_settings(places: Sequence[Place]) -> Settings:
    """Two more files held the added tokens, before `added_tokens_decoder` did."""
    name = "tokenizer_config.json"
    places = [place for place in places if place.side_file(name)][:1] or places
    settings = find_config(places, name)
    if "added_tokens_decoder" not in settings:
        try:
            settings |= find_config(places, "special_tokens_map.json")
            if added := find_config(places, "added_tokens.json"):
                settings["added_tokens"] = added
        # They nearly always repeat tokenizer.json, so other programs leave them out of the cache.
        except NotCachedError as error:
            warn(f"{error}; using the added tokens of tokenizer.json")
    return settings


def _call_settings(transformer: Settings) -> Settings:
    """What sentence-transformers passes to the tokenizer with each batch."""
    if "message" in (transformer.get("modality_config") or {}):
        raise _refusal("a chat template")
    groups = transformer.get("processing_kwargs") or {}
    settings: Settings = groups.get("text", {}) | groups.get("common", {})
    for key, value in settings.items():
        if key not in _USUAL_CALL and (key, value) not in _USUAL_CUTS:
            raise _refusal(f"{key} = {value!r}")
    return settings


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{_TRANSFORMER_FILES[0]} asks for {what}, which Plait does not implement: "
        "tokenise the texts yourself, and give them as a .npz file"
    )


def _length(config: Settings, key: str) -> int | None:
    if (value := config.get(key)) is None:
        return None
    if not isinstance(value, int | float) or math.isnan(value):
        raise ModelError(f"the model's configuration has {key} = {value!r}, which is not a number")
    return int(value) if 0 < value < UNLIMITED else None
