"""Keeps a reply to a JSON schema, by masking the tokens that could not go on with one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from plait.ir import Array
from plait.support.errors import InputError
from plait.tasks.generation.description import Description

# With free whitespace, a model may never write anything else.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def guided_tokenizer(description: Description) -> LLTokenizer:
    size = max(description.vocabulary, description.tokenizer.get_vocab_size())
    return LLTokenizer(description.tokenizer.to_str(), size, sorted(description.ends) or None)


class Schema:
    def __init__(self, tokenizer: LLTokenizer, schema: Any) -> None:
        if not isinstance(schema, Mapping):
            raise InputError(f"schema must be a JSON schema as a dict, found {schema!r:.60}")
        try:
            grammar = LLMatcher.grammar_from_json_schema(dict(schema), _SPACING)
        except (TypeError, ValueError) as error:
            raise InputError(f"the schema is not JSON: {error}") from None
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)
        self._check()

    def mask(self, logits: Array) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf

    def accept(self, token: int) -> bool:
        """Whether the value is complete with it, and nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"cannot follow the schema: {self._matcher.get_error()}")
