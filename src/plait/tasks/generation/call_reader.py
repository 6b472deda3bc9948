"""Finds the calls of tools in a reply. Once one has begun, a grammar keeps it to its schema."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from plait.ir import Array
from plait.tasks.generation.call_syntax import CallSyntax
from plait.tasks.generation.grammar import LENIENT, Grammar, json_rule
from plait.tasks.generation.reply import ToolCall, undecided
from plait.tasks.generation.tools import Offer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# With one of these, a schema may list further properties elsewhere.
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}


class CallReader:
    """The guide of a reply that may call tools. If it calls none, it follows the `schema`.

    `added` has the ids of the tokenizer's added tokens.
    """

    def __init__(
        self,
        tokenizer: LLTokenizer,
        added: Mapping[str, int],
        syntax: CallSyntax,
        offer: Offer,
        schema: Mapping[str, Any] | None,
    ) -> None:
        self._syntax, self._offer = syntax, offer
        spelt = "".join(filter(None, vars(syntax).values()))
        # The grammar can only name these, and the detokenizer may leave them out.
        self._special = {
            number: text
            for text, number in added.items()
            if text in spelt and tokenizer.is_special_token(number)
        }
        self._is_guided = offer.is_required or schema is not None
        answer = [] if schema is None or offer.is_required else [f"start: {json_rule(schema)}"]
        self._grammar = Grammar(tokenizer, self._lark(), *answer)
        # Without a tag, only a tool's name tells a call from other JSON.
        heads = [syntax.opening + name + syntax.between for name in offer.callable]
        self._triggers = [syntax.tag] if syntax.tag else heads
        self._may_follow_text = bool(syntax.tag) and not self._is_guided
        self._held, self._has_spoken, self._is_calling = "", False, False

    @property
    def is_complete(self) -> bool:
        return self._grammar.is_complete

    def mask(self, logits: Array) -> None:
        if self._is_guided:
            self._grammar.mask(logits)

    def read(self, token: int, text: str) -> str:
        tag, special = self._syntax.tag, self._special.get(token)
        if self._is_guided:
            self._grammar.read(token, text)
        self._held += special if special and (self._is_calling or special == tag) else text
        if self._is_calling:
            return ""
        at = self._possible_call()
        said, rest = self._held[:at], self._held[at:]
        if rest.startswith(tuple(self._triggers)):
            if not self._is_guided and not self._grammar.begin_with(rest.removeprefix(tag)):
                said, rest = self._held, ""
            else:
                self._is_calling = self._is_guided = True
        self._held, self._has_spoken = rest, self._has_spoken or bool(said.strip())
        return said

    def finish(self) -> tuple[str, tuple[ToolCall, ...]]:
        """A call that was cut short is text."""
        syntax, text, calls = self._syntax, self._held, []
        names, at = "|".join(map(re.escape, self._offer.callable)), 0
        lead: str | None = syntax.opening
        while self._is_calling and lead is not None:
            head = re.compile(rf"{_loosely(lead)}({names}){_loosely(syntax.between)}(?=\{{)")
            if not (found := head.match(text, at)):
                break
            try:
                _, at = json.JSONDecoder().raw_decode(text, found.end())
            except (ValueError, RecursionError):
                break
            calls.append(ToolCall(found[1], text[found.end() : at]))
            lead = syntax.joint
        is_closed = calls and "".join(syntax.closing.split()).startswith("".join(text[at:].split()))
        rest = text[at:].removeprefix(syntax.closing if calls else "")
        return "" if is_closed else rest, tuple(calls)

    def _possible_call(self) -> int:
        """Where one begins in the text that is held, or may yet begin."""
        held, triggers = self._held, self._triggers
        at = min((held.index(x) for x in triggers if x in held), default=undecided(held, triggers))
        is_first = not self._has_spoken and not held[:at].strip()
        return at if is_first or self._may_follow_text else len(held)

    def _lark(self) -> str:
        syntax, offer, spell = self._syntax, self._offer, self._terminals
        opening = syntax.opening.removeprefix("" if self._is_guided else syntax.tag)
        more = f"({spell(syntax.joint)} call)*" if offer.allows_several and syntax.joint else ""
        calls = (f"{spell(name + syntax.between)} f{n}" for n, name in enumerate(offer.callable))
        rules = {
            "start": f"{spell(opening)} call {more} {spell(syntax.closing)}",
            "call": " | ".join(calls),
        }
        for number, function in enumerate(offer.callable.values()):
            rules[f"f{number}"] = json_rule(_arguments(function))
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _terminals(self, text: str) -> str:
        ids = {token: number for number, token in self._special.items()}
        any_special = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
        parts = filter(None, re.split(f"({any_special})", text))
        return " ".join(
            f"<[{ids[x]}]>" if x in ids else json.dumps(x, ensure_ascii=False) for x in parts
        )


def _arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    """An object. A function has no use for properties that it does not list."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = isinstance(required, list) and not schema.keys() & _COMBINING
    if is_plain and isinstance(listed, Mapping) and all(str(x) in listed for x in required):
        schema.setdefault("additionalProperties", False)
    return schema if function.get("strict") else schema | {"x-guidance": LENIENT}


def _loosely(text: str) -> str:
    """SentencePiece drops the space before a reply's first word."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", text)))
