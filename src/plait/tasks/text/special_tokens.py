"""Cuts the tokens of a text or a pair, and puts the special tokens around them.

The tokenizers library could, but it keeps what it cuts off: for a pair, in every combination.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from plait.ir import Array

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Stand for the texts, and lie past any vocabulary.
_PLACEHOLDERS = (2**31 - 1, 2**31 - 2)
# Where a token lies in its text, and whether it goes on with a word. Special ones start at -1.
SPAN = np.dtype([("start", np.int64), ("end", np.int64), ("is_subword", bool)])


@dataclass(frozen=True)
class Tokens:
    ids: Array
    type_ids: Array
    cut: bool
    spans: Array | None = None  # Of `SPAN`, if they were asked for.

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Template:
    """What the tokenizer's post-processor makes of texts that are one placeholder each."""

    ids: tuple[int, ...]
    type_ids: tuple[int, ...]

    @staticmethod
    def of(tokenizer: Tokenizer, texts: int) -> Template:
        parts = [tokenizer.encode("", add_special_tokens=False) for _ in range(texts)]
        for number, part in enumerate(parts):
            part.pad(1, pad_id=_PLACEHOLDERS[number], pad_type_id=number)
        whole = tokenizer.post_process(parts[0], parts[1] if texts == 2 else None)
        return Template(tuple(whole.ids), tuple(whole.type_ids))

    @property
    def special(self) -> int:
        return sum(number not in _PLACEHOLDERS for number in self.ids)

    @property
    def prefix(self) -> tuple[int, ...]:
        return tuple(takewhile(lambda number: number not in _PLACEHOLDERS, self.ids))

    @property
    def suffix(self) -> tuple[int, ...]:
        return tuple(takewhile(lambda number: number not in _PLACEHOLDERS, self.ids[::-1]))[::-1]

    def filled(self, texts: Sequence[Sequence[int]], cut: bool) -> Tokens:
        placed = dict(zip(_PLACEHOLDERS, texts, strict=False))
        ids: list[int] = []
        type_ids: list[int] = []
        for number, type_id in zip(self.ids, self.type_ids, strict=True):
            part = placed.get(number, (number,))
            ids += part
            type_ids += [type_id] * len(part)
        return Tokens(np.array(ids, np.int32), np.array(type_ids, np.int8), cut)


def longest_first(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens each text keeps. Of two that are cut, the longer gets an odd one."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
