"""Text as a job: tokenised a window at a time, and batched by length within each window."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

from plait.cli.inference.batches import MASK, TextInputs
from plait.cli.inference.labels import Ranking
from plait.cli.inference.pooling import Finish, find_token_axes
from plait.cli.inference.rows import Example, Row
from plait.cli.inference.step import Step
from plait.cli.inference.tokens import Tokenizer, Tokens
from plait.cli.messages import counted
from plait.cli.specs import ranked
from plait.errors import InputError
from plait.model import Model

if TYPE_CHECKING:
    from plait.data import Dataset

# A window's results wait in memory until all are there, so fewer if each token has its own.
WINDOW_ROWS, WINDOW_ROWS_BY_TOKEN = 2048, 256
WINDOW_CHARACTERS = 4 << 20


class TextJob:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        max_length: int | None,
        finish: Finish,
        ranking: Ranking | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._inputs = TextInputs([ranked(spec, "input") for spec in model.inputs])
        fixed = self._inputs.length
        if max_length and fixed and max_length > fixed:
            raise InputError(
                f"--max-length is {max_length}, but the model takes only {fixed} tokens"
            )
        self.limit = max_length or min(
            filter(None, (tokenizer.configured_limit(), fixed)), default=None
        )

        outputs = [ranked(spec, "output") for spec in model.outputs]
        token_axes = {spec.name: find_token_axes(spec, fixed) for spec in outputs}
        treatments = finish.treatments(outputs, token_axes)
        collate = partial(self._inputs.feeds, pad_id=tokenizer.pad_id)
        advice = "check --max-length and --tokenizer"
        self.step = Step(collate, outputs, token_axes, treatments, ranking, "line", advice)
        self.is_by_token = not ranking and any(each.token_axes for each in treatments.values())

    def settings(self) -> dict[str, Any]:
        tokenizer = self._tokenizer
        return {
            "the tokenizer": tokenizer.fingerprint,
            "the padding token": tokenizer.pad_id,
            "the side that is cut": tokenizer.cut_side,
            "--max-length": self.limit,
        }

    def batches(self, rows: Iterator[Row]) -> Dataset:
        from plait.data import from_generator

        windows = from_generator(partial(self._windows, rows))
        # One thread, since the tokenizer has its own, and its truncation is a shared setting.
        return windows.map(self._batched, parallelism=1).prefetch(1).flat_map(iter)

    def _windows(self, rows: Iterator[Row]) -> Iterator[list[Row]]:
        size = WINDOW_ROWS_BY_TOKEN if self.is_by_token else WINDOW_ROWS
        window: list[Row] = []
        characters = 0
        for row in rows:
            window.append(row)
            characters += len(row.text)
            if len(window) == size or characters >= WINDOW_CHARACTERS:
                yield window
                window, characters = [], 0
        if window:
            yield window

    def _batched(self, window: Sequence[Row]) -> list[list[Example]]:
        """The bad rows come first, so that they stop a run before its work on the others."""
        # Some tokenizers make tokens of trailing spaces, which nobody sees in an editor.
        tokens = self._tokenizer.encode([row.text.rstrip() for row in window], self.limit)
        rows = list(map(self._measured, window, tokens))
        good = list(compress(zip(rows, tokens, strict=True), (not row.error for row in rows)))
        bad: list[Example] = [(row, None) for row in rows if row.error]
        groups = self._inputs.batches([row.tokens for row, _ in good])
        batches = [[good[index] for index in group] for group in groups]
        return [bad, *batches] if bad else batches

    def _measured(self, row: Row, tokens: Tokens) -> Row:
        fixed = self._inputs.length
        if row.error:
            return row
        if not len(tokens):
            return row.failed(f"gives no tokens: {row.text!r}")
        if fixed and not self._inputs.masked and len(tokens) != fixed:
            return row.failed(
                f"has {counted(len(tokens), 'token')}, but the model takes exactly {fixed}, "
                f"and has no {MASK} to hide padding: export it with a variable length"
            )
        return replace(row, tokens=len(tokens), is_cut=tokens.cut)
