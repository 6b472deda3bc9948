"""Builds a tokenizer from the vocabulary in a GGUF file's metadata."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from plait.support.errors import UnsupportedError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"
# Phi-3's added tokens swallow the whitespace after them, but for these. No key says so.
_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")

_ENDING, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = _ENDING, _LEAD + r"\p{L}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"


def _pattern(words: Sequence[str], digits: int, after_signs: str = "") -> str:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return "|".join([*words, rf"\p{{N}}{{1,{digits}}}", signs, r"\s*[\r\n]+|\s+(?!\S)|\s+"])


class _Splitting(NamedTuple):
    pattern: str | None = None  # None is GPT-2's.
    takes_whole_words: bool = False  # Those in the vocabulary, whatever the merges would make.
    has_start: bool = False  # Unless the file says otherwise.
    composes: bool = False  # To Unicode's NFC.
    parts_digits: bool = False


_LLAMA_3 = _Splitting(_pattern(_WORDS, 3), takes_whole_words=True, has_start=True)
_TEKKEN = _LLAMA_3._replace(pattern=_pattern(_CASED_WORDS, 1, "/"))
# The file only names the rule by which a text is split into words.
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    "smollm": _Splitting(parts_digits=True),
    **dict.fromkeys(["llama3", "llama-v3", "llama-bpe", "falcon3"], _LLAMA_3),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Splitting(_LLAMA_3.pattern)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(_pattern(_WORDS, 1), composes=True)),
    **dict.fromkeys(["tekken", "pixtral"], _TEKKEN),
    "gpt-4o": _Splitting(_pattern([f"{word}{_ENDING}?" for word in _CASED_WORDS], 3, "/")),
}


def gguf_tokenizer(metadata: Mapping[str, Any], architecture: str) -> Tokenizer:
    """It adds no token of its own. `metadata` has its keys without "tokenizer.ggml."."""
    tokens = metadata["tokens"]
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if (kind := metadata["model"]) not in ("gpt2", "llama"):
        raise UnsupportedError(f"the file's tokenizer is {kind!r:.40}, which Plait lacks")
    tokenizer = (_byte_level if kind == "gpt2" else _sentencepiece)(metadata, ids)
    strips = architecture == "phi3" and kind == "llama"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                # Older converters call a chat's markers user-defined.
                special=type_ != _USER_DEFINED or (token[:2], token[-2:]) == ("<|", "|>"),
                rstrip=strips and token not in _UNSTRIPPED,
                normalized=False,
            )
            for token, type_ in zip(tokens, metadata["token_type"], strict=True)
            if type_ in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    return tokenizer


def has_start(metadata: Mapping[str, Any]) -> bool:
    usual = metadata["model"] == "llama" or _SPLITTINGS[metadata["pre"]].has_start
    return bool(metadata.get("add_bos_token", usual))


def has_space_prefix(metadata: Mapping[str, Any]) -> bool:
    return metadata["model"] == "llama" and bool(metadata.get("add_space_prefix", True))


def _byte_level(metadata: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    if not (rule := _SPLITTINGS.get(name := metadata.get("pre", ""))):
        raise UnsupportedError(f"the file's tokenizer splits by {name!r:.40}, which Plait lacks")
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * rule.parts_digits
    if rule.pattern:
        steps.append(pre_tokenizers.Split(Regex(rule.pattern), "isolated"))
    merges: Any = [tuple(merge.split(" ")) for merge in metadata["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule.takes_whole_words))
    as_bytes = pre_tokenizers.ByteLevel(False, use_regex=not rule.pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if rule.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(metadata: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    """After a special token it adds a space only where there is none.

    Mistral's templates spell that space and Llama 2's do not, and each model learnt just one.
    """
    unknown = metadata["tokens"][metadata.get("unknown_token_id", 0)]
    merges = _merges(ids, metadata["scores"], metadata["token_type"])
    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    has_prefix = has_space_prefix(metadata)
    scheme = "always" if has_prefix else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(has_prefix), 0)])
    return tokenizer


def _merges(
    ids: Mapping[str, int], scores: Sequence[float], types: Sequence[int]
) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a third, those with the best score first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        if types[ids[token]] in (_NORMAL, _USER_DEFINED)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
