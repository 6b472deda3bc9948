"""Keeps a reply to a grammar, by masking the tokens that could not go on with one."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from plait.ir import Array
from plait.support.errors import InputError
from plait.tasks.generation.description import Description
from plait.tasks.generation.reply import ToolCall

LENIENT = {"lenient": True}  # Keywords that cannot be enforced are ignored.
# With free whitespace, a model may never write anything else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def guided_tokenizer(description: Description) -> LLTokenizer:
    size = max(description.vocabulary, description.tokenizer.get_vocab_size())
    return LLTokenizer(description.tokenizer.to_str(), size, sorted(description.ends) or None)


def json_rule(schema: Any) -> str:
    """In llguidance's Lark. Under `x-guidance`, a schema may have that library's `lenient`."""
    if not isinstance(schema, Mapping):
        raise InputError(f"schema must be a JSON schema as a dict, found {schema!r:.60}")
    settings = {"x-guidance": _SPACING | {"lenient": schema.get("x-guidance") == LENIENT}}
    try:
        return f"%json {json.dumps({**schema, **settings}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON: {error}") from None


class Grammar:
    """The guide of a reply that follows one of these from the first token.

    Alternatives have a matcher each, since in one the greedy lexer would choose between them.
    """

    def __init__(self, tokenizer: LLTokenizer, *alternatives: str) -> None:
        self._tokenizer = tokenizer
        self._matchers = [_matcher(tokenizer, lark) for lark in alternatives]
        self._check()

    @property
    def is_complete(self) -> bool:
        return all(matcher.is_stopped() for matcher in self._matchers)

    def mask(self, logits: Array) -> None:
        masks = (np.frombuffer(each.compute_bitmask(), np.uint8) for each in self._matchers)
        bits = reduce(np.bitwise_or, masks)
        self._check()
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf

    def read(self, token: int, text: str) -> str:
        if left := [each for each in self._matchers if each.consume_token(token)]:
            self._matchers = left
        self._check()
        return text

    def begin_with(self, text: str) -> bool:
        """Whether its only alternative can begin so. If it can, it now has."""
        tokens, (matcher,) = self._tokenizer.tokenize_str(text), self._matchers
        return matcher.validate_tokens(tokens) == len(tokens) and matcher.consume_tokens(tokens)

    def finish(self) -> tuple[str, tuple[ToolCall, ...]]:
        return "", ()

    def _check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                raise InputError(f"cannot follow the schema: {matcher.get_error()}")


def _matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    # Text that the grammar forces is tokenised, so it could become a special token that it spells.
    if any(map(tokenizer.is_special_token, tokenizer.tokenize_str(lark))):
        lark = f'%llguidance {{"no_forcing": true}}\n{lark}'
    return LLMatcher(tokenizer, lark, log_level=0)
