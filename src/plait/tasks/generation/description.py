"""What a language model's files say beside its weights: its tokenizer, template and defaults."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from plait.frontends.architectures.decoders import from_config, from_gguf
from plait.frontends.weights.gguf import Gguf
from plait.loading.model_files import ModelFiles, find_config, find_file, interpreting
from plait.support.errors import ModelError, UnsupportedError
from plait.tasks.generation.sampling import Sampling
from plait.tasks.text.config import TextConfig, load_text_config

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# A GGUF file names one token that ends a reply, where a model may have several.
_ENDS = "<|im_end|> <|eot_id|> <|eom_id|> <|end|> <end_of_turn> <|endoftext|> <|end_of_text|>"
_ENDS_IF_SPECIAL = ("<eos>", "</s>")  # Some vocabularies have these as ordinary text.
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "context_length")
_LLAMA_CPP_SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
_GGUF_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_GGUF_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


@dataclass(frozen=True)
class Description:
    vocabulary: int
    context: int
    tokenizer: Tokenizer
    start: tuple[int, ...]  # What goes before a plain text.
    ends: frozenset[int]
    template: str | None
    named_tokens: Mapping[str, str]  # For the template, such as "bos_token".
    sampling: Sampling
    # SentencePiece puts a space even before a text that begins with one, and `tokenizer` does not.
    adds_first_space: bool = False


def describe_gguf(file: Gguf) -> Description:
    from plait.tasks.generation.gguf_tokenizer import gguf_tokenizer, has_space_prefix, has_start

    def section(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}

    design, own = from_gguf.design_of(file), section("tokenizer.ggml.")
    try:
        tokenizer = gguf_tokenizer(own, file.metadata["general.architecture"])
        ids = {k.removesuffix("_token_id"): v for k, v in own.items() if k.endswith("_token_id")}
        spelt = {
            role: tokenizer.id_to_token(ids[key]) for role, key in _NAMED.items() if key in ids
        }
        named = {f"{role}_token": text for role, text in spelt.items() if text}
        start = (ids["bos"],) if has_start(own) else ()
        ends = {ids.get(role) for role in ("eos", "eot", "eom")}
        ends |= set(map(tokenizer.token_to_id, _ENDS.split()))
        others = map(tokenizer.token_to_id, _ENDS_IF_SPECIAL)
        ends |= {x for x in others if x is not None and not tokenizer.decode([x])}
        given = {
            _GGUF_SAMPLING[k]: v
            for k, v in section("general.sampling.").items()
            if k in _GGUF_SAMPLING
        }
        sampling = replace(_LLAMA_CPP_SAMPLING, **given)
    except UnsupportedError:
        raise
    # The tokenizers library has no error type of its own.
    except Exception as error:
        raise ModelError(f"the GGUF file's tokenizer is missing or malformed: {error!r}") from None
    template = file.metadata.get("tokenizer.chat_template")
    known = frozenset(end for end in ends if end is not None)
    sizes = design.vocabulary, design.context
    return Description(
        *sizes, tokenizer, start, known, template, named, sampling, has_space_prefix(own)
    )


def describe_checkpoint(files: ModelFiles) -> Description:
    config = load_text_config([files], None)
    design = from_config.design_of(config.model)
    defaults = find_config([files], "generation_config.json")
    return _from_side_files(files, config, design.vocabulary, design.context, defaults)


def describe_export(files: ModelFiles) -> Description:
    """An ONNX decoder has onnxruntime-genai's settings beside it, or those of transformers."""
    config, genai = load_text_config([files], None), find_config([files], "genai_config.json")
    if not genai and not config.model:
        raise ModelError(f"{str(files.path)!r} has no genai_config.json or config.json beside it")
    with interpreting("genai_config.json" if genai else "config.json"):
        model = genai["model"] if genai else config.model
        defaults = find_config([files], "generation_config.json")
        defaults = model | genai.get("search", {}) if genai else defaults
        key = next((key for key in _CONTEXT_KEYS if key in model), _CONTEXT_KEYS[0])
        vocabulary, context = (operator.index(model[each]) for each in ("vocab_size", key))
        if min(vocabulary, context) < 1:
            raise ValueError(f"vocab_size and {key} must be positive")
    return _from_side_files(files, config, vocabulary, context, defaults)


def _from_side_files(
    files: ModelFiles,
    config: TextConfig,
    vocabulary: int,
    context: int,
    defaults: Mapping[str, Any],
) -> Description:
    from plait.tasks.text.special_tokens import Template
    from plait.tasks.text.tokenizer import read_tokenizer
    from plait.tasks.text.tokenizer_overrides import overridden

    with interpreting("tokenizer_config.json"):
        tokenizer, _ = overridden(read_tokenizer([files], None, config).tokenizer, config)
        names = (key for key in config.tokenizer if key.endswith("_token"))
        named = {key: text for key in names if (text := config.named_token(key))}
        template = config.tokenizer.get("chat_template")
        if isinstance(template, list):
            template = next((x["template"] for x in template if x["name"] == "default"), None)
        if path := find_file([files], "chat_template.jinja"):
            template = path.read_text("utf-8-sig")
    with interpreting("generation_config.json"):
        defaults = defaults or config.model
        ends = defaults.get("eos_token_id", config.model.get("eos_token_id"))
        ends = frozenset([ends] if isinstance(ends, int) else ends or ())
        usual = {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
        given = {key: usual[key] if defaults.get(key) is None else defaults[key] for key in usual}
        sampling = Sampling(**given | ({} if defaults.get("do_sample") else {"temperature": 0}))
    start = Template.of(tokenizer, 1).prefix
    return Description(vocabulary, context, tokenizer, start, ends, template, named, sampling)
