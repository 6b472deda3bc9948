"""Turns text into token ids, with a model's `tokenizer.json` and the limit in its configuration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from plait.cli.source import LocalModel, ModelFiles, find_config
from plait.errors import InputError, ModelError
from plait.ir import Array

if TYPE_CHECKING:
    import tokenizers

# The library's encodings take far more memory than their ids, so few are alive at a time.
CHUNK = 1024
# Configurations spell "no limit" as a huge number.
UNLIMITED = 10**9
# These count positions from just past the padding id, so their tables have two rows to spare.
_OFFSET_POSITIONS = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
    *("camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet"),
)


@dataclass(frozen=True)
class Tokens:
    ids: Array
    type_ids: Array
    cut: bool

    def __len__(self) -> int:
        return len(self.ids)


class Tokenizer:
    def __init__(
        self, tokenizer: tokenizers.Tokenizer, configured: Sequence[ModelFiles], fingerprint: str
    ) -> None:
        self.fingerprint = fingerprint
        self._tokenizer = tokenizer
        self._configured = configured
        self.pad_id, self.cut_side = self._pad_id(), self._truncation_side()
        tokenizer.no_padding()

    def configured_limit(self) -> int | None:
        """The length that the model was tuned for, or else the longest that it can take."""
        if tuned := _length(self._config("sentence_bert_config.json"), "max_seq_length"):
            return tuned
        config = self._config("config.json")
        positions = _length(config, "max_position_embeddings") or _length(config, "n_positions")
        if positions and config.get("model_type") in _OFFSET_POSITIONS:
            positions -= 2
        declared = _length(self._config("tokenizer_config.json"), "model_max_length")
        return min(filter(None, (positions, declared)), default=None)

    def encode(self, texts: Sequence[str], limit: int | None) -> list[Tokens]:
        special = self._tokenizer.num_special_tokens_to_add(False)
        if limit is not None and limit <= special:
            raise InputError(
                f"a length of {limit} leaves no room for text beside {special} special tokens"
            )
        chunks = (texts[start : start + CHUNK] for start in range(0, len(texts), CHUNK))
        return [tokens for chunk in chunks for tokens in self._encode_chunk(chunk, limit)]

    def _encode_chunk(self, texts: Sequence[str], limit: int | None) -> list[Tokens]:
        tokenizer = self._tokenizer
        tokenizer.no_truncation()
        try:
            encodings = tokenizer.encode_batch_fast(texts)
        # The library has no error type of its own.
        except Exception as error:
            raise ModelError(f"the tokenizer cannot encode the text: {error}") from None
        cut = [limit is not None and len(encoding) > limit for encoding in encodings]
        if limit is not None and any(cut):
            # The tokenizer does the cutting, since it knows which special tokens to keep.
            tokenizer.enable_truncation(limit, direction=self.cut_side)
            shortened = iter(tokenizer.encode_batch_fast(list(compress(texts, cut))))
            encodings = [next(shortened) if c else e for e, c in zip(encodings, cut, strict=True)]
        return [
            Tokens(np.array(e.ids, np.int32), np.array(e.type_ids, np.int8), was_cut)
            for e, was_cut in zip(encodings, cut, strict=True)
        ]

    def _pad_id(self) -> int:
        """A decoder that classifies finds each row's last token by this id, not by the mask."""
        declared = self._config("config.json").get("pad_token_id")
        if isinstance(declared, int) and 0 <= declared < self._tokenizer.get_vocab_size():
            return declared
        padding = self._tokenizer.padding
        return int(padding["pad_id"]) if padding else 0

    def _truncation_side(self) -> str:
        """A model that is about the end of a text, such as a dialogue, loses its beginning."""
        stored = (self._tokenizer.truncation or {}).get("direction")
        side = self._config("tokenizer_config.json").get("truncation_side", stored)
        return "left" if side == "left" else "right"

    def _config(self, name: str) -> dict[str, Any]:
        return find_config(self._configured, name)


def load_tokenizer(model: ModelFiles, named: Path | None) -> Tokenizer:
    import tokenizers

    path = named or model.side_file("tokenizer.json")
    if path is None:
        raise ModelError("found no tokenizer.json with the model: name one with --tokenizer")
    try:
        content = path.read_text("utf-8-sig")
        tokenizer = tokenizers.Tokenizer.from_str(content)
    except OSError as error:
        raise ModelError(f"cannot read the tokenizer {str(path)!r}: {error.strerror}") from None
    except Exception as error:
        raise ModelError(f"{str(path)!r} is not a tokenizer.json: {error}") from None
    configured = [model, LocalModel(named)] if named else [model]
    return Tokenizer(tokenizer, configured, xxhash.xxh3_128_hexdigest(content.encode()))


def _length(config: dict[str, Any], key: str) -> int | None:
    value = config.get(key)
    return int(value) if isinstance(value, int | float) and 0 < value < UNLIMITED else None
