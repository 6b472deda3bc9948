"""Tokenises only as much of a long text as is kept, since each character takes about 150 bytes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING

from plait.support.limits import require_memory

if TYPE_CHECKING:
    from tokenizers import Encoding

Encode = Callable[[str], "Encoding"]

# The most characters that are added to what is tokenised at once.
PIECE = 1 << 17
_BYTES_PER_CHARACTER = 150
# Tokens between the last that is kept and the place of the cut, which may lie in an added token.
_SPARE_TOKENS = 64
# Of a stretch that is one token or none, this many characters stay at each end.
_SPARE_CHARACTERS = 256


def first_size(wanted: int) -> int:
    """Enough characters for so many tokens of most texts."""
    return 6 * (wanted + _SPARE_TOKENS)


def first_piece(text: str, wanted: int, from_end: bool) -> str:
    return text[-first_size(wanted) :] if from_end else text[: first_size(wanted)]


def require_room(characters: int) -> None:
    require_memory(characters * _BYTES_PER_CHARACTER, "its tokens")


def end_tokens(
    encode: Encode, text: str, wanted: int, from_end: bool, first: Encoding
) -> list[int]:
    """The ids of the text's first or last tokens: more than `wanted`, unless they are all.

    `first` is the encoding of its first piece, which usually settles them.
    """
    piece, encoding = first_piece(text, wanted, from_end), first
    taken = step = len(piece)
    while taken < len(text) and not _is_settled(encoding, wanted, from_end, len(piece)):
        piece = _squeezed(encode, piece, encoding)
        step = max(min(2 * step, PIECE), len(piece) // 2)
        if from_end:
            piece = text[-taken - step : -taken] + piece
        else:
            piece += text[taken : taken + step]
        taken += step
        require_room(len(piece))
        encoding = encode(piece)
    return list(encoding.ids)


def count_tokens(encode: Encode, text: str) -> int:
    """Piece by piece. Each ends before a space if it has one, where tokenizers split anyway."""
    count = start = 0
    while start < len(text):
        end = start + PIECE
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        count += len(encode(text[start:end]))
        start = end
    return count


def _is_settled(encoding: Encoding, wanted: int, from_end: bool, characters: int) -> bool:
    """Whether the rest of the text can no longer change the tokens that are wanted."""
    if len(encoding) <= wanted + _SPARE_TOKENS:
        return False
    words = encoding.word_ids[:: -1 if from_end else 1]
    # To some tokenizers all of a text is one word, and then only distance can tell.
    return bool(words[wanted] != words[-1]) or (characters >= PIECE and len(words) > 2 * wanted)


def _squeezed(encode: Encode, piece: str, encoding: Encoding) -> str:
    """A shorter text with the same tokens, if it has long runs of spaces or long unknown words."""
    edges = sorted({0, len(piece), *(edge for span in encoding.offsets for edge in span)})
    parts = (piece[start:end] for start, end in pairwise(edges))
    spare = _SPARE_CHARACTERS
    shorter = "".join(p[:spare] + p[-spare:] if len(p) > 2 * spare else p for p in parts)
    return shorter if len(shorter) < len(piece) and encode(shorter).ids == encoding.ids else piece
