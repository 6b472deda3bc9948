"""Turns a text, a list of token ids or a list of chat messages into the model's tokens."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

from plait.support.errors import InputError, ModelError
from plait.tasks.generation.description import Description
from plait.tasks.rows import has_surrogate, listed

if TYPE_CHECKING:
    from jinja2 import Template
    from tokenizers import Tokenizer

# No token is longer, so a text of more characters for each token of the context cannot fit.
_LONGEST_TOKEN = 256


class Prompts:
    def __init__(self, description: Description) -> None:
        self._description = description
        added = description.tokenizer.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        texts = sorted(self._special, key=len, reverse=True)
        self._any_special = "|".join(map(re.escape, texts)) or "(?!)"

    def tokens(self, prompt: Any) -> tuple[list[int], bool]:
        """With whether it is a chat, whose reply begins afresh."""
        description = self._description
        items = [] if isinstance(prompt, str) else listed(prompt, "the prompt")
        if is_chat := bool(items) and isinstance(items[0], Mapping):
            tokens = self._chat(items)
        elif isinstance(prompt, str):
            tokens = self._encode(description.tokenizer, prompt)
            # A text that spells out its first token does not get it twice.
            tokens = (
                tokens if tuple(tokens[:1]) == description.start else [*description.start, *tokens]
            )
        elif all(isinstance(x, Integral) and not isinstance(x, bool) for x in items):
            tokens = list(map(int, items))
        else:
            raise InputError("a prompt is a text, a list of token ids or a list of chat messages")
        if not tokens:
            raise InputError("the prompt is empty, and the model has no token to begin with")
        if not 0 <= min(tokens) <= max(tokens) < description.vocabulary:
            raise InputError(
                f"the prompt has ids outside the vocabulary of {description.vocabulary:,}"
            )
        if len(tokens) > description.context:
            raise self._too_long(f"{len(tokens):,} tokens")
        return tokens, is_chat

    def _chat(self, messages: Sequence[Any]) -> list[int]:
        """A mark inside each special token that a message spells keeps it text."""
        for number, each in enumerate(messages):
            if not isinstance(each, Mapping) or not all(
                isinstance(each.get(key), str) for key in ("role", "content")
            ):
                raise InputError(f"message {number} must have a role and a content, both texts")
        mark = f"\ue000{int.from_bytes(os.urandom(8))}\ue000"
        starts = re.compile(f"(?={self._any_special})(.)", re.DOTALL)
        text = self._render(_map_texts(lambda x: starts.sub(rf"\1{mark}", x), messages))
        if mark not in text:
            return self._encode(self._description.tokenizer, text)
        tokens: list[int] = []
        for number, part in enumerate(re.split(f"({self._any_special})", text)):
            is_special = number % 2
            plain = part.replace(mark, "")
            tokens += [self._special[part]] if is_special else self._encode(self._literal, plain)
        return tokens

    def _render(self, messages: Any) -> str:
        template, named = self._template, self._description.named_tokens
        try:
            return template.render(messages=messages, add_generation_prompt=True, **named)
        except InputError:
            raise
        # A template is a program, and may fail in any way.
        except Exception as error:
            raise InputError(
                f"the model's chat template fails on these messages: {error}"
            ) from None

    @cached_property
    def _template(self) -> Template:
        """In the environment that transformers gives it."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if not isinstance(source := self._description.template, str):
            raise InputError("the model has no chat template: give it a text as its prompt")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        try:
            return sandbox.from_string(source)
        except TemplateError as error:
            raise ModelError(f"the model's chat template is malformed: {error}") from None

    @cached_property
    def _literal(self) -> Tokenizer:
        """To this copy, a special token's text is text like any other."""
        tokenizer = self._description.tokenizer
        copy: Tokenizer = type(tokenizer).from_str(tokenizer.to_str())
        copy.encode_special_tokens = True
        return copy

    def _encode(self, tokenizer: Tokenizer, text: str) -> list[int]:
        if len(text) > _LONGEST_TOKEN * self._description.context:
            raise self._too_long(f"{len(text):,} characters")
        if has_surrogate(text):
            raise InputError("the prompt has half of a surrogate pair")
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _too_long(self, length: str) -> InputError:
        context = self._description.context
        return InputError(f"the prompt has {length}, but the model's context is {context:,} tokens")


def _map_texts(function: Callable[[str], str], thing: Any) -> Any:
    if isinstance(thing, Mapping):
        return {_map_texts(function, k): _map_texts(function, v) for k, v in thing.items()}
    if isinstance(thing, list | tuple):
        return [_map_texts(function, each) for each in thing]
    return function(thing) if isinstance(thing, str) else thing


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _now(form: str) -> str:
    return datetime.now().strftime(form)
