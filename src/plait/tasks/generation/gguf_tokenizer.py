"""Builds a tokenizer from the vocabulary in a GGUF file's metadata."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from plait.support.errors import UnsupportedError

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "▁"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_OTHERS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3 = ("llama3", "llama-v3", "llama-bpe")
_QWEN = ("qwen2", "deepseek-r1-qwen")


def gguf_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    """It adds no token of its own. `metadata` has its keys without "tokenizer.ggml."."""
    tokens = metadata["tokens"]
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if (kind := metadata["model"]) not in ("gpt2", "llama"):
        raise UnsupportedError(f"the file's tokenizer is {kind!r:.40}, which Plait lacks")
    tokenizer = (_byte_level if kind == "gpt2" else _sentencepiece)(metadata, ids)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=type_ != _USER_DEFINED, normalized=False)
            for token, type_ in zip(tokens, metadata["token_type"], strict=True)
            if type_ in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    return tokenizer


def _byte_level(metadata: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    """The file only names the rule by which a text is split into words."""
    rule = metadata.get("pre")
    if rule in LLAMA_3 or rule in _QWEN:
        digits = r"\p{N}{1,3}" if rule in LLAMA_3 else r"\p{N}"
        steps: list[Any] = [pre_tokenizers.Split(Regex(_WORDS + digits + _OTHERS), "isolated")]
    elif rule in ("smollm", "gpt-2"):
        steps = [pre_tokenizers.Digits(individual_digits=True)] if rule == "smollm" else []
    else:
        raise UnsupportedError(f"the file's tokenizer splits by {rule!r:.40}, which Plait lacks")
    merges: Any = [tuple(merge.split(" ")) for merge in metadata["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule in LLAMA_3))
    as_bytes = pre_tokenizers.ByteLevel(False, use_regex=rule in ("smollm", "gpt-2"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if rule in _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(metadata: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    unknown = metadata["tokens"][metadata.get("unknown_token_id", 0)]
    merges = _merges(ids, metadata["scores"])
    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    has_prefix = metadata.get("add_space_prefix", True)
    prefix = [normalizers.Prepend(_SPACE)] if has_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(has_prefix), 0)])
    return tokenizer


def _merges(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a third, those with the best score first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
