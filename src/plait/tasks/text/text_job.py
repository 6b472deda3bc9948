"""Text as a job: tokenised a window at a time, and batched by length within each window."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import xxhash

from plait.loading.tensor_specs import RankedSpec, ranked
from plait.model import Model
from plait.support.errors import InputError
from plait.tasks.batch_runner import BATCH_BYTES, BatchRunner, Readout
from plait.tasks.postprocessing.entities import Entities
from plait.tasks.postprocessing.outputs import Postprocessing, find_token_axes
from plait.tasks.reporting import counted
from plait.tasks.rows import Example, Row
from plait.tasks.text.batching import MASK, POSITIONS, TYPES, Budget, TextInputs, chunks
from plait.tasks.text.config import TextConfig
from plait.tasks.text.special_tokens import Tokens
from plait.tasks.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from plait.data import Dataset

# A window's texts and results wait in memory until all are there.
WINDOW_ROWS = 2048
WINDOW_CHARACTERS = 4 << 20
WINDOW_BYTES = 16 << 20


class TextJob:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        max_length: int | None,
        prompt: str,
        finish: Postprocessing,
        readout: Readout | None,
        budget: Budget,
        strips: bool,
        unpaired: Tokenizer | None = None,
    ) -> None:
        """With `strips`, spaces at a text's end are left out: in a file nobody sees them.

        `unpaired` takes the first text of each pair whose second is empty.
        """
        self._budget, self._unpaired = budget, unpaired
        self._strips, self._wants_spans = strips, isinstance(readout, Entities)
        self._tokenizer, self._max_length, self._prompt = tokenizer, max_length, prompt
        stored, config = tokenizer.stored, tokenizer.config
        specs = [ranked(spec, "input") for spec in model.inputs]
        self._inputs = TextInputs(specs, stored.pads_left(config), config.first_position)
        fixed = self._inputs.length
        if max_length and fixed and max_length > fixed:
            raise InputError(
                f"`max_length=` is {max_length}, but the model takes only {fixed} tokens"
            )
        self.limit = self._limit(config)

        outputs = [ranked(spec, "output") for spec in model.outputs]
        token_axes = {spec.name: find_token_axes(spec, fixed) for spec in outputs}
        prompt_length = tokenizer.prompt_length(prompt) if prompt else 0
        self._finish = replace(finish, prompt_length=prompt_length)
        treatments = self._finish.treatments(outputs, token_axes)
        collate = partial(self._inputs.feeds, pad_id=stored.pad_id(config))
        advice = "check `max_length=` and `tokenizer=`"
        self.step = BatchRunner(collate, outputs, token_axes, treatments, readout, "line", advice)
        self.is_by_token = not readout and any(each.token_axes for each in treatments.values())
        # The outputs as a window holds them.
        self._held = [
            replace(spec, shape=spec.shape[::2]) if treatments[spec.name].modes else spec
            for spec in ([] if readout else outputs)
        ]

    def settings(self) -> dict[str, Any]:
        inputs, overrides = self._inputs, dict(self._tokenizer.overrides)
        if TYPES not in inputs.names:
            overrides.pop(TYPES, None)
        if POSITIONS in inputs.names and inputs.first_position:
            overrides[POSITIONS] = inputs.first_position
        spelt = json.dumps(overrides, sort_keys=True).encode()
        return self.lengths_and_padding(self._tokenizer.config) | {
            "the tokenizer": self._tokenizer.stored.fingerprint,
            "the tokenizer's configuration": overrides and xxhash.xxh3_128_hexdigest(spelt),
            "the side that is padded": inputs.pads_left and inputs.masked and "left",
            "the prompt": self._prompt,
            "a step of modules.json": self._finish.fingerprint(self.step.treatments),
        }

    def lengths_and_padding(self, config: TextConfig) -> dict[str, Any]:
        stored = self._tokenizer.stored
        return {
            "the padding token": stored.pad_id(config),
            "the side that is cut": stored.cut_side(config),
            "--max-length": self._limit(config),
        }

    def batches(self, rows: Iterator[Row]) -> Dataset:
        from plait.data import from_generator

        windows = from_generator(partial(_windows, rows))
        # One thread, since the tokenizer has its own.
        return windows.map(self._batched, parallelism=1).prefetch(1).flat_map(iter)

    def batches_in_turn(self, rows: Iterable[Row]) -> Iterator[list[Example]]:
        """On the caller's thread alone."""
        for window in _windows(rows):
            yield from self._batched(window)

    def _limit(self, config: TextConfig) -> int | None:
        limits = filter(None, (config.limit, self._inputs.length))
        return self._max_length or min(limits, default=None)

    def _batched(self, window: Sequence[Row]) -> list[list[Example]]:
        texts = list(map(self._texts, window))
        tokens = self._tokenizer.encode(texts, self.limit, self._wants_spans)
        for place, row in enumerate(texts):
            if self._unpaired and not row[1]:
                (tokens[place],) = self._unpaired.encode([row[:1]], self.limit)
        examples = map(self._measured, window, tokens)
        # Only the tokens tell how large the results are, so the window is divided again.
        read = self.step.readout.row_bytes if self.step.readout else 0
        parts = chunks(examples, lambda e: read + _row_bytes(self._held, e[0].tokens), WINDOW_BYTES)
        return [batch for part in parts for batch in self.grouped(part)]

    def _texts(self, row: Row) -> list[str]:
        first, second = (x.rstrip() if self._strips else x for x in (row.text, row.text_pair))
        return [self._prompt + first, second][: self._tokenizer.texts]

    def grouped(self, examples: Sequence[Example]) -> list[list[Example]]:
        """The bad rows come first, so that they stop a run before its work on the others."""

        def most_rows(length: int) -> int:
            return BATCH_BYTES // max(_row_bytes(self.step.outputs, length), 1)

        good = [example for example in examples if not example[0].error]
        bad = [example for example in examples if example[0].error]
        groups = self._inputs.batches([row.tokens for row, _ in good], most_rows, self._budget)
        batches = [[good[index] for index in group] for group in groups]
        return [bad, *batches] if bad else batches

    def _measured(self, row: Row, tokens: Tokens | MemoryError) -> Example:
        fixed = self._inputs.length
        if row.error:
            return row, None
        if isinstance(tokens, MemoryError):
            advice = "" if self.limit else "; cut it with `max_length=`"
            return row.failed(f"is too long: {tokens}{advice}"), None
        if not len(tokens):
            return row.failed(f"gives no tokens: {row.text[:40]!r}"), None
        if fixed and not self._inputs.masked and len(tokens) != fixed:
            return row.failed(
                f"has {counted(len(tokens), 'token')}, but the model takes exactly {fixed}, "
                f"and has no {MASK} to hide padding: export it with a variable length"
            ), None
        return replace(row, tokens=len(tokens), is_cut=tokens.cut), tokens


def _windows(rows: Iterable[Row]) -> Iterator[list[Row]]:
    return chunks(rows, lambda row: row.characters, WINDOW_CHARACTERS, WINDOW_ROWS)


def _row_bytes(outputs: Sequence[RankedSpec], tokens: int) -> int:
    """A size that varies is the number of tokens."""
    return sum(
        spec.dtype.itemsize * math.prod(tokens if isinstance(n, str) else n for n in spec.shape[1:])
        for spec in outputs
    )
