"""Turns a reply's tokens into text as they come, a whole character at a time.

It works on each token's bytes. The tokenizers library decodes a run of byte tokens all or nothing,
so its own stream loses good characters beside a bad one, or raises.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Byte-level BPE spells a visible byte as itself, and the others from U+0100 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
_BYTES = {chr(256 + _HIDDEN.index(x) if x in _HIDDEN else x): x for x in range(256)}
_LONGEST_CHARACTER = 4


class Detokenizer:
    """`before` is what the reply continues, which may end within a character."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._tokenizer, self._utf8 = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")
        self._is_byte_level = self._joined("a", "Ġ") == "a "
        self._has_byte_tokens = self._joined("<0x41>") == "A"
        self._has_begun = False  # SentencePiece drops the space before the first word.
        for token in before[-_LONGEST_CHARACTER:]:
            self.step(token)

    def step(self, token: int) -> str:
        # The model may have more rows than the tokenizer has tokens.
        if (piece := self._tokenizer.id_to_token(token)) is None or self._is_special(token):
            return ""
        found, self._has_begun = self._bytes(piece), True
        return self._utf8.decode(found)

    def _is_special(self, token: int) -> bool:
        decode = self._tokenizer.decode
        return bool(decode([token]) != decode([token], skip_special_tokens=False))

    def _bytes(self, piece: str) -> bytes:
        if self._is_byte_level:
            is_spelt = all(each in _BYTES for each in piece)  # An added token may not be.
            return bytes(_BYTES[each] for each in piece) if is_spelt else piece.encode()
        if self._has_byte_tokens and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return (self._joined("a", piece)[1:] if self._has_begun else self._joined(piece)).encode()

    def _joined(self, *pieces: str) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(list(pieces))) if decoder else " ".join(pieces)
