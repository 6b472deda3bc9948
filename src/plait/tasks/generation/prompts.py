"""Turns a text, a list of token ids or a list of chat messages into the model's tokens."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

from plait.support.errors import InputError
from plait.tasks.generation.call_syntax import CallSyntax, syntax_of
from plait.tasks.generation.description import Description
from plait.tasks.generation.tools import in_plain_words, with_parsed_calls, with_short_ids
from plait.tasks.rows import has_surrogate, listed

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from plait.tasks.generation.chat_template import ChatTemplate

# No token is longer, so a text of more characters for each token of the context cannot fit.
_LONGEST_TOKEN = 256


class Prompts:
    def __init__(self, description: Description) -> None:
        self._description = description
        added = description.tokenizer.get_added_tokens_decoder()
        self._special = {number: token for number, token in added.items() if token.special}
        texts = sorted((x.content for x in self._special.values()), key=len, reverse=True)
        self._any_special = "|".join(map(re.escape, texts)) or "(?!)"
        self._any_opening = "|".join({re.escape(text[0]) for text in texts}) or "(?!)"
        self._alias = _secret()

    def tokens(
        self, prompt: Any, tools: Sequence[Any] = (), arguments: Any = None
    ) -> tuple[list[int], bool]:
        """With whether it is a chat, whose reply begins afresh. `arguments` are its template's."""
        description = self._description
        items = [] if isinstance(prompt, str) else listed(prompt, "the prompt")
        if is_chat := bool(items) and isinstance(items[0], Mapping):
            tokens = self._chat(items, tools, {} if arguments is None else arguments)
        elif tools or arguments:
            raise InputError("tools and template_arguments need a list of chat messages")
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

    @cached_property
    def own_call_syntax(self) -> CallSyntax | None:
        own = self._description
        ends = list(filter(None, map(own.tokenizer.id_to_token, own.ends)))
        return syntax_of(self._template.render, ends)

    @cached_property
    def _has_system_role(self) -> bool:
        probe = [{"role": role, "content": f"PROBE_{role}"} for role in ("system", "user")]
        try:
            return "PROBE_system" in self._template.render(probe)
        except InputError:
            return False

    def _chat(self, given: Sequence[Any], tools: Sequence[Any], arguments: Any) -> list[int]:
        """A mark inside each special token that a message spells keeps it text."""
        if not isinstance(arguments, Mapping):
            raise InputError(f"template_arguments must be a dict, found {arguments!r:.60}")
        messages = [_checked(number, each) for number, each in enumerate(given)]
        has_calls = any(each["role"] == "tool" or each.get("tool_calls") for each in messages)
        if tools or has_calls:
            if not (syntax := self.own_call_syntax):
                messages, tools = in_plain_words(messages, tools, self._has_system_role), ()
            elif syntax.has_ids:
                messages = list(map(with_short_ids, messages))
        chat = [messages, tools, arguments]
        self._check_length(said := "".join(_texts_in(chat)))
        # One character, since a message may have a mark for each of its own.
        taken = {*said, *(self._description.template or "")}
        mark = next((x for x in map(chr, range(0xE001, 0xF900)) if x not in taken), _secret())
        spelt, opened = (_marked(chat, x, mark) for x in (self._any_special, self._any_opening))
        text, specials = self._template.render(*spelt), re.compile(self._any_special)
        if opened != spelt:
            # A template that joins or edits messages may make a special token of their parts.
            # Marking all that could open one stops that, but hides tags that templates look for.
            safe = self._template.render(*opened)
            text = text if specials.findall(text) == specials.findall(safe) else safe
        if mark not in text:
            return self._encode(self._description.tokenizer, text)
        tokenizer, own_ids = self._literal
        text = specials.sub(lambda found: self._alias + found[0], text).replace(mark, "")
        tokens = self._encode(tokenizer, text)
        if forged := (self._special.keys() - {self._unknown}).intersection(tokens):
            name = self._special[min(forged)].content
            raise InputError(f"a message spells {name!r}, which this tokenizer cannot keep as text")
        return [own_ids.get(token, token) for token in tokens]

    @property
    def _unknown(self) -> int | None:
        tokenizer = self._description.tokenizer
        name = getattr(tokenizer.model, "unk_token", None)
        return tokenizer.token_to_id(name) if name else None

    @cached_property
    def _template(self) -> ChatTemplate:
        from plait.tasks.generation.chat_template import ChatTemplate

        if not isinstance(source := self._description.template, str):
            raise InputError("the model has no chat template: give it a text as its prompt")
        return ChatTemplate(source, self._description.named_tokens)

    @cached_property
    def _literal(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A copy that knows special tokens only by an alias, and their own ids by the aliases'.

        It reads a chat in one piece, since the spaces beside a special token depend on it.
        """
        from tokenizers import AddedToken

        tokenizer = self._description.tokenizer
        copy: Tokenizer = type(tokenizer).from_str(tokenizer.to_str())
        copy.encode_special_tokens = True
        aliases = {
            number: AddedToken(
                self._alias + x.content, lstrip=x.lstrip, rstrip=x.rstrip, normalized=False
            )
            for number, x in self._special.items()
        }
        copy.add_tokens(list(aliases.values()))
        return copy, {copy.token_to_id(x.content): number for number, x in aliases.items()}

    def _encode(self, tokenizer: Tokenizer, text: str) -> list[int]:
        self._check_length(text)
        if has_surrogate(text):
            raise InputError("the prompt has half of a surrogate pair")
        text = " " + text if self._description.adds_first_space and text[:1] == " " else text
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _check_length(self, text: str) -> None:
        if len(text) > _LONGEST_TOKEN * self._description.context:
            raise self._too_long(f"{len(text):,} characters")

    def _too_long(self, length: str) -> InputError:
        context = self._description.context
        return InputError(f"the prompt has {length}, but the model's context is {context:,} tokens")


def _checked(number: int, message: Any) -> Mapping[str, Any]:
    own = message if isinstance(message, Mapping) else {}
    own = with_parsed_calls(number, own) if own.get("tool_calls") else own
    if not all(isinstance(own.get(key), str) for key in ("role", "content")):
        raise InputError(f"message {number} must have a role and a content, both texts")
    return own


def _secret() -> str:
    return f"\ue000{int.from_bytes(os.urandom(8))}\ue000"


def _marked(chat: Any, where: str, mark: str) -> Any:
    """With `mark` after the first character of each match."""
    starts = re.compile(f"(?={where})(.)", re.DOTALL)
    try:
        return _map_texts(lambda text: starts.sub(rf"\1{mark}", text), chat)
    except RecursionError:
        raise InputError("a message or a tool is nested too deeply") from None


def _texts_in(chat: Any) -> Iterator[str]:
    things = [chat]
    while things:
        if isinstance(thing := things.pop(), str):
            yield thing
        elif isinstance(thing, Mapping | list | tuple):
            things += thing.items() if isinstance(thing, Mapping) else thing


def _map_texts(function: Callable[[str], str], thing: Any) -> Any:
    if isinstance(thing, Mapping):
        return {_map_texts(function, k): _map_texts(function, v) for k, v in thing.items()}
    if isinstance(thing, list | tuple):
        return [_map_texts(function, each) for each in thing]
    return function(thing) if isinstance(thing, str) else thing
