"""Turns a token classifier's logits into labelled spans of the text, as transformers does."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from plait.ir import Array
from plait.support.errors import InputError
from plait.tasks.postprocessing.top_k import softmax
from plait.tasks.rows import Columns, Example

_OUTSIDE = "O"


class Aggregation(StrEnum):
    """`NONE` gives tokens. The others join tokens, or else words, from each B- through its I-s."""

    NONE = "none"
    SIMPLE = "simple"
    # How a word gets one label from its tokens.
    FIRST = "first"
    AVERAGE = "average"
    MAX = "max"


class _Tagged(NamedTuple):
    label: str
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Entities:
    labels: tuple[str, ...]
    aggregation: Aggregation
    row_bytes = 4096

    def read(self, outputs: Columns, batch: Sequence[Example]) -> Columns:
        if not isinstance(logits := outputs.get("logits"), list) or logits[0].ndim != 2:
            raise InputError(
                "tagging needs an output 'logits' of shape [batch, tokens, classes]; "
                f"found {list(outputs)}"
            )
        if (classes := logits[0].shape[1]) != len(self.labels):
            raise InputError(f"the model has {classes} classes, but {len(self.labels)} labels")
        pairs = zip(logits, batch, strict=False)
        return {"entities": [self._of(row.text, x, tokens.spans) for x, (row, tokens) in pairs]}

    def _of(self, text: str, logits: Array, spans: Array) -> Array:
        is_text = spans["start"] >= 0
        tagged = list(self._tagged(softmax(logits[is_text].astype(np.float64)), spans[is_text]))
        found = tagged if self.aggregation is Aggregation.NONE else _joined(tagged)
        rows: list[Any] = [
            (*each, text[each.start : each.end]) for each in found if each.label != _OUTSIDE
        ]
        label, piece = (f"U{max((len(row[i]) for row in rows), default=1)}" for i in (0, 4))
        fields = ("label", label), ("start", "i8"), ("end", "i8"), ("score", "f4"), ("text", piece)
        return np.array(rows, list(fields))

    def _tagged(self, scores: Array, spans: Array) -> Iterator[_Tagged]:
        by_word = self.aggregation not in (Aggregation.NONE, Aggregation.SIMPLE)
        starts = [i for i in range(len(spans)) if not (by_word and i and spans["is_subword"][i])]
        for first, end in zip(starts, [*starts[1:], len(spans)], strict=False):
            own = scores[first:end]
            chosen = (
                own[own.max(axis=1).argmax()] if self.aggregation is Aggregation.MAX else own[0]
            )
            chosen = own.mean(axis=0) if self.aggregation is Aggregation.AVERAGE else chosen
            best = int(chosen.argmax())
            start, stop = int(spans["start"][first]), int(spans["end"][end - 1])
            yield _Tagged(self.labels[best], start, stop, float(chosen[best]))


def _joined(pieces: Iterable[_Tagged]) -> list[_Tagged]:
    groups: list[list[_Tagged]] = []
    for piece in pieces:
        begins = piece.label.startswith("B-")
        if begins or not groups or _kind(piece.label) != _kind(groups[-1][-1].label):
            groups.append([])
        groups[-1].append(piece)
    return list(map(_entity, groups))


def _entity(group: Sequence[_Tagged]) -> _Tagged:
    label, score = group[0].label.split("-", 1)[-1], sum(x.score for x in group) / len(group)
    return _Tagged(label, group[0].start, group[-1].end, score)


def _kind(label: str) -> str:
    return re.sub("^[BI]-", "", label)
