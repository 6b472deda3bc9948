"""Applies what `tokenizer_config.json` overrides in `tokenizer.json`, as transformers does.

There, each tokenizer class reads some settings and ignores the rest, and real files carry many that
their class ignores. So the class decides here too. Where no file names one, every setting counts.
"""

from __future__ import annotations

import json
import re
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from plait.tasks.text.config import Settings, TextConfig

# The normalisers or the pre-tokenizers, as `tokenizer.json` spells them.
Steps = list[dict[str, Any]]

_UNNAMED = ""
_GENERIC = {"pretrained", "tokenizersbackend"}
BERT = {"bert", "distilbert", "electra", "convbert", "mobilebert", "squeezebert", "ernie"}
BERT |= {"megatronbert", "nomicbert", "layoutlm"}
_WORDPIECE = {*BERT, "mpnet", "funnel"}
_LOWER_CASING = {"albert", "debertav2", "rembert", "xlnet", _UNNAMED}
# What the Metaspace pre-tokenizer does without `add_prefix_space`, in the classes that read it.
_WITHOUT_PREFIX = {"debertav2": "first"} | dict.fromkeys(
    ("albert", "barthez", "bigbird", "camembert", "rembert", "xglm", "xlmroberta", _UNNAMED),
    "never",
)
# These replace the stored steps for spaces, which would make a token of a space at the end.
_SPLIT_AT_SPACES = {"xlmroberta", "camembert"}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
# The post-processors that classes build, and their usual first and last token.
_ENDS: dict[str, tuple[Any, str, str]] = dict.fromkeys(
    BERT, (processors.BertProcessing, "[CLS]", "[SEP]")
)
_ENDS |= dict.fromkeys(("roberta", "mpnet"), (processors.RobertaProcessing, "<s>", "</s>"))
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_BERT_NORMALIZER = {
    "type": "BertNormalizer",
    "clean_text": True,
    "handle_chinese_chars": True,
    "strip_accents": None,
    "lowercase": True,
}
_LOWERCASE = {"type": "Lowercase"}
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def overridden(tokenizer: Tokenizer, config: TextConfig) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer that the model's library would use, and each part of it that has changed."""
    before, settings, family = _parts(tokenizer), config.tokenizer, family_of(config)
    normalizer, pre_tokenizer = before["normalizer"], before["pre_tokenizer"]
    if settings and family not in _GENERIC:
        if family in _WORDPIECE and isinstance(tokenizer.model, models.WordPiece):
            normalizer = [_BERT_NORMALIZER]
        if family == "llama" and getattr(tokenizer.model, "byte_fallback", False):
            normalizer, pre_tokenizer = [], [_llama_metaspace(settings)]
        if family in _SPLIT_AT_SPACES and isinstance(tokenizer.model, models.Unigram):
            normalizer = [step for step in normalizer if step["type"] == "Precompiled"]
            pre_tokenizer = [{"type": "WhitespaceSplit"}, _METASPACE]
        normalizer = _normalizer(normalizer, settings, family)
        pre_tokenizer = _pre_tokenizer(pre_tokenizer, settings, family)
    if config.transformer.get("do_lower_case") and not any(map(_lowers, normalizer)):
        normalizer = [_LOWERCASE, *normalizer]

    if pre_tokenizer != before["pre_tokenizer"]:
        tokenizer.pre_tokenizer = _built(pre_tokenizers, "pretokenizers", pre_tokenizer)
    if normalizer != before["normalizer"]:
        tokenizer.normalizer = _built(normalizers, "normalizers", normalizer)
        # Added tokens are normalised once, when the tokenizer is made.
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
    _add_tokens(tokenizer, config)
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    if settings and family in _ENDS:
        _use_named_tokens(tokenizer, config, *_ENDS[family])
    return tokenizer, {k: part for k, part in _parts(tokenizer).items() if part != before[k]}


def gives_types(config: TextConfig) -> bool:
    """Since transformers 5, the generic class gives token types only where its settings ask."""
    names = config.tokenizer.get("model_input_names")
    return family_of(config) not in _GENERIC if names is None else "token_type_ids" in names


def family_of(config: TextConfig) -> str:
    name = config.tokenizer.get("tokenizer_class") or config.model.get("tokenizer_class")
    name = name or config.model.get("model_type") or _UNNAMED
    family = re.sub("tokenizer(fast)?$|[-_]", "", name.lower())
    # Many other architectures name this class, and get the generic one.
    is_borrowed = family == "llama" and config.model.get("model_type", "llama") != "llama"
    return "pretrained" if is_borrowed else family


def _normalizer(steps: Steps, settings: Settings, family: str) -> Steps:
    if any(step["type"] == "BertNormalizer" for step in steps):
        given = {name: settings[key] for key, name in _BERT_SETTINGS.items() if key in settings}
        return [step | given if step["type"] == "BertNormalizer" else step for step in steps]
    if family in _LOWER_CASING and "do_lower_case" in settings:
        steps = _switched(steps, [_LOWERCASE], settings["do_lower_case"])
    if family in _LOWER_CASING - {"debertav2"} and "keep_accents" in settings:
        stripping = [{"type": "NFKD"}, {"type": "StripAccents"}]
        steps = _switched(steps, stripping, not settings["keep_accents"])
    return steps


def _pre_tokenizer(steps: Steps, settings: Settings, family: str) -> Steps:
    if family == "debertav2" and "split_by_punct" in settings:
        splitting = [{"type": "Punctuation", "behavior": "Isolated"}]
        steps = _switched(steps, splitting, settings["split_by_punct"])
    if (adds := settings.get("add_prefix_space")) is None:
        return steps
    changes: dict[str, Settings] = {"ByteLevel": {"add_prefix_space": bool(adds)}}
    if family in _WITHOUT_PREFIX:
        changes["Metaspace"] = {"prepend_scheme": "always" if adds else _WITHOUT_PREFIX[family]}
    return [step | changes.get(step["type"], {}) for step in steps]


def _llama_metaspace(settings: Settings) -> Settings:
    scheme = "always" if settings.get("legacy") else "first"
    scheme = "never" if settings.get("add_prefix_space") is False else scheme
    return _METASPACE | {"prepend_scheme": scheme, "split": False}


def _switched(steps: Steps, group: Steps, is_on: bool) -> Steps:
    if is_on == (group[-1] in steps):
        return steps
    return [*group, *steps] if is_on else [step for step in steps if step not in group]


def _lowers(step: Settings) -> bool:
    return step == _LOWERCASE or bool(step.get("lowercase"))


def _add_tokens(tokenizer: Tokenizer, config: TextConfig) -> None:
    """`added_tokens_decoder` replaces a token's flags. The other settings only add tokens."""
    settings = config.tokenizer
    listed = settings.get("added_tokens_decoder") or {}
    tokenizer.add_tokens([_token(listed[number]) for number in sorted(listed, key=int)])

    special = [
        settings[key] for key in settings if key.endswith("_token") and config.named_token(key)
    ]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    special += extra.values() if isinstance(extra, dict) else extra
    tokens = {token.content: token for token in (_token(each, special=True) for each in special)}
    plain: dict[str, int] = settings.get("added_tokens") or {}
    numbered = {
        text: tokens.get(text) or _token(text) for text in sorted(plain, key=plain.__getitem__)
    }
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([t for text, t in (numbered | tokens).items() if text not in known])


def _token(spelt: str | Settings, **flags: bool) -> AddedToken:
    fields: Settings = {"content": spelt} if isinstance(spelt, str) else spelt
    known: Settings = {key: fields[key] for key in _TOKEN_FIELDS if key in fields} | flags
    return AddedToken(**known)


def _use_named_tokens(
    tokenizer: Tokenizer, config: TextConfig, processor: Any, first: str, last: str
) -> None:
    tokens = config.named_token("sep_token") or last, config.named_token("cls_token") or first
    ends = [(token, tokenizer.token_to_id(token)) for token in tokens]
    if all(number is not None for _, number in ends):
        # They decide only whether a token's span begins at the space before it.
        flags = config.tokenizer.get("trim_offsets", True), config.tokenizer.get("add_prefix_space")
        is_roberta = processor is processors.RobertaProcessing
        tokenizer.post_processor = processor(*ends, *map(bool, flags if is_roberta else ()))
    if isinstance(tokenizer.model, models.WordPiece):
        tokenizer.model.unk_token = config.named_token("unk_token") or tokenizer.model.unk_token


def _parts(tokenizer: Tokenizer) -> dict[str, Any]:
    added, empty = tokenizer.get_added_tokens_decoder(), tokenizer.encode("", "")
    return {
        "normalizer": _steps(tokenizer.normalizer),
        "pre_tokenizer": _steps(tokenizer.pre_tokenizer),
        "added_tokens": [
            [n, *(getattr(added[n], f) for f in _TOKEN_FIELDS)] for n in sorted(added)
        ],
        "split_special_tokens": tokenizer.encode_special_tokens,
        "template": [empty.ids, empty.type_ids],
        "unk_token": getattr(tokenizer.model, "unk_token", None),
    }


def _steps(component: Any) -> Steps:
    def flat(step: Settings) -> Steps:
        inner = step.get("normalizers", step.get("pretokenizers"))
        return [step] if inner is None else [each for item in inner for each in flat(item)]

    return [] if component is None else flat(json.loads(component.__getstate__()))


def _built(package: Any, key: str, steps: Steps) -> Any:
    """The library reads a component from JSON only when it unpickles one."""
    component = package.Sequence([])
    try:
        component.__setstate__(json.dumps({"type": "Sequence", key: steps}).encode())
    # The library has no error type of its own.
    except Exception as error:
        raise ValueError(error) from None
    return component
