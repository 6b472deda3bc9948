"""Turns a text or a pair into token ids, with a model's `tokenizer.json` and its configuration."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from plait.loading.model_files import Place, find_file, interpreting
from plait.support.errors import InputError, ModelError, warn
from plait.tasks.text import long_text
from plait.tasks.text.batching import chunks
from plait.tasks.text.config import TextConfig
from plait.tasks.text.special_tokens import SPAN, Template, Tokens, longest_first

if TYPE_CHECKING:
    import tokenizers


@dataclass(frozen=True)
class StoredTokenizer:
    """A `tokenizer.json` as it is on disk."""

    tokenizer: tokenizers.Tokenizer
    fingerprint: str
    padding: dict[str, Any]
    truncation: dict[str, Any]
    size: int

    def pad_id(self, config: TextConfig) -> int:
        """A decoder that classifies finds each row's last token by this id, not by the mask."""
        name = config.named_token("pad_token")
        for number in config.model.get("pad_token_id"), name and self.tokenizer.token_to_id(name):
            if isinstance(number, int) and 0 <= number < self.size:
                return number
        return int(self.padding.get("pad_id", 0))

    def cut_side(self, config: TextConfig) -> str:
        """A model that is about the end of a text, such as a dialogue, loses its beginning."""
        side = config.tokenizer.get("truncation_side", self.truncation.get("direction"))
        return "left" if side == "left" else "right"

    def pads_left(self, config: TextConfig) -> bool:
        return bool(config.tokenizer.get("padding_side", self.padding.get("direction")) == "left")


class Tokenizer:
    """For rows of so many `texts`: one or two. `overrides` are the changes to the stored one."""

    def __init__(self, stored: StoredTokenizer, config: TextConfig, texts: int) -> None:
        from plait.tasks.text.tokenizer_overrides import gives_types, overridden

        self.stored, self.config, self.texts = stored, config, texts
        self._cuts_left = stored.cut_side(config) == "left"
        with interpreting("tokenizer_config.json"):
            self._tokenizer, self.overrides = overridden(stored.tokenizer, config)
            has_types = gives_types(config)
        self._single = Template.of(self._tokenizer, 1)
        self._template = template = Template.of(self._tokenizer, texts)
        if not has_types and any(template.type_ids):
            self._template = replace(template, type_ids=(0,) * len(template.ids))
            self.overrides["token_type_ids"] = False
        self._warn_of_unused_ends()

    @property
    def gives_types(self) -> bool:
        return any(self._template.type_ids)

    def encode(
        self, rows: Sequence[Sequence[str]], limit: int | None, with_spans: bool = False
    ) -> list[Tokens | MemoryError]:
        """The tokens of each row, or the reason why it is too long."""
        special = self._template.special
        if limit is not None and limit <= special:
            raise InputError(
                f"a length of {limit} leaves no room for text beside {special} special tokens"
            )
        room = None if limit is None else limit - special
        longest = long_text.PIECE if room is None else long_text.first_size(room)

        def characters(row: Sequence[str]) -> int:
            return sum(min(len(text), longest) for text in row)

        results: list[Tokens | MemoryError] = []
        # The library's encodings take far more memory than the text, so few are alive at a time.
        for chunk in chunks(rows, characters, long_text.PIECE):
            first = self._first_pieces([text for row in chunk for text in row], longest, room)
            for row in chunk:
                try:
                    ids = [self._ids(text, first.get(text), room) for text in row]
                    tokens = self._cut(row, ids, room)
                    results.append(self._located(row[0], tokens) if with_spans else tokens)
                except MemoryError as error:
                    results.append(error.with_traceback(None))
        return results

    def prompt_length(self, prompt: str) -> int:
        """The tokens that come before a text's own, as sentence-transformers counts them."""
        ids = self._single.filled([self._encode(prompt).ids], False).ids
        last = self._tokenizer.get_added_tokens_decoder().get(ids[-1]) if len(ids) else None
        is_closed = bool(self._single.suffix) or bool(last and last.special)
        return len(ids) - is_closed

    def _first_pieces(
        self, texts: Sequence[str], longest: int, room: int | None
    ) -> dict[str, tokenizers.Encoding]:
        """Short texts whole, and the end that is kept of long ones, on the library's threads."""
        short = [text for text in texts if len(text) <= longest]
        pieces = {
            text: long_text.first_piece(text, room, self._cuts_left)
            for text in texts
            if room is not None and len(text) > longest
        }
        with _encoding():
            encodings = self._tokenizer.encode_batch_fast(short, add_special_tokens=False)
            encodings += self._tokenizer.encode_batch([*pieces.values()], add_special_tokens=False)
        return dict(zip([*short, *pieces], encodings, strict=True))

    def _ids(self, text: str, first: tokenizers.Encoding | None, room: int | None) -> list[int]:
        if first is None:
            long_text.require_room(len(text))
            first = self._encode(text)
        if room is None:
            return list(first.ids)
        return long_text.end_tokens(self._encode, text, room, self._cuts_left, first)

    def _cut(self, texts: Sequence[str], ids: Sequence[list[int]], room: int | None) -> Tokens:
        lengths = list(map(len, ids))
        if room is None or sum(lengths) <= room:
            return self._template.filled(ids, False)
        if len(ids) == 2 and room % 2 and min(lengths) > room:
            # Either may have more tokens than were read, and it matters which is the longer.
            lengths = [long_text.count_tokens(self._encode, text) for text in texts]
        counts = zip(ids, longest_first(lengths, room), strict=True)
        kept = [each[len(each) - n :] if self._cuts_left else each[:n] for each, n in counts]
        return self._template.filled(kept, True)

    def _located(self, text: str, tokens: Tokens) -> Tokens:
        """With the spans of a lone text's tokens, found in the least of it that gives them all."""
        first, count = len(self._template.prefix), len(tokens) - self._template.special
        ids, size = tokens.ids[first : first + count].tolist(), long_text.first_size(count)
        while True:
            long_text.require_room(size := min(size, len(text)))
            shift = len(text) - size if self._cuts_left else 0
            found = self._encode(text[shift : shift + size])
            kept = slice(len(found) - count, None) if self._cuts_left else slice(count)
            if size == len(text) or (len(found) > count and found.ids[kept] == ids):
                break
            size *= 2
        spans = np.full(len(tokens), -1, SPAN)
        spans[first : first + count] = [
            (start + shift, end + shift, self._is_subword(text, number, start + shift, end + shift))
            for number, (start, end) in zip(found.ids[kept], found.offsets[kept], strict=True)
        ]
        return replace(tokens, spans=spans)

    def _is_subword(self, text: str, number: int, start: int, end: int) -> bool:
        """By the rules of transformers, which goes by spaces where tokens bear no mark."""
        # By its id, since a Unigram encoding spells an unknown token as the text does.
        model, token = self._tokenizer.model, self._tokenizer.id_to_token(number) or ""
        if token == (self.config.named_token("unk_token") or getattr(model, "unk_token", "<unk>")):
            return False
        if getattr(model, "continuing_subword_prefix", None):
            return len(token) != end - start
        return start > 0 and " " not in text[start - 1 : start + 1]

    def _encode(self, text: str) -> tokenizers.Encoding:
        with _encoding():
            # Unlike `encode`, this releases the GIL.
            return self._tokenizer.encode_batch([text], add_special_tokens=False)[0]

    def _warn_of_unused_ends(self) -> None:
        """The releases of transformers differ on this, and last-token pooling depends on it."""
        for key, found in ("bos", self._single.prefix), ("eos", self._single.suffix):
            if self.config.tokenizer.get(f"add_{key}_token") and not found:
                warn(
                    f"tokenizer_config.json sets add_{key}_token, but tokenizer.json adds no such "
                    "token, and as in transformers 5, tokenizer.json decides"
                )


def read_tokenizer(
    places: Sequence[Place], named: Path | None, config: TextConfig
) -> StoredTokenizer:
    if path := named or find_file(places, "tokenizer.json"):
        content, tokenizer = _read_json(path)
    else:
        from plait.tasks.text.vocabulary import from_vocabulary

        content = (tokenizer := from_vocabulary(places, config)).to_str()
    fingerprint = xxhash.xxh3_128_hexdigest(content.encode())
    padding, truncation = tokenizer.padding or {}, tokenizer.truncation or {}
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return StoredTokenizer(tokenizer, fingerprint, padding, truncation, tokenizer.get_vocab_size())


def _read_json(path: Path) -> tuple[str, tokenizers.Tokenizer]:
    import tokenizers

    try:
        content = path.read_text("utf-8-sig")
        return content, tokenizers.Tokenizer.from_str(content)
    except OSError as error:
        raise ModelError(f"cannot read the tokenizer {str(path)!r}: {error.strerror}") from None
    except Exception as error:
        raise ModelError(f"{str(path)!r} is not a tokenizer.json: {error}") from None


@contextmanager
def _encoding() -> Iterator[None]:
    try:
        yield
    # The library has no error type of its own.
    except Exception as error:
        raise ModelError(f"the tokenizer cannot encode the text: {error}") from None
