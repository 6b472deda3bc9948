"""A model's chat template, rendered in Jinja's sandbox with what transformers gives it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from plait.support.errors import InputError, ModelError


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        # To a template, what is undefined is not `none`.
        self._given = {"documents": None, "add_generation_prompt": True, **named_tokens}
        try:
            self._template = sandbox.from_string(source)
            read = meta.find_undeclared_variables(sandbox.parse(source))
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise ModelError(f"the model's chat template is malformed: {error}") from None
        self._settable = read - {"messages", "tools", "add_generation_prompt", *named_tokens}

    def render(self, messages: Any, tools: Any = None, arguments: Mapping[str, Any] = {}) -> str:
        if unread := [name for name in arguments if name not in self._settable]:
            raise InputError(f"the model's chat template has no variable {unread[0]!r:.60} to set")
        try:
            chat = {"messages": messages, "tools": tools or None}
            return self._template.render({**self._given, **arguments, **chat})
        except InputError:
            raise
        # A template is a program, and may fail in any way.
        except Exception as error:
            raise InputError(
                f"the model's chat template fails on these messages: {error}"
            ) from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012  Jinja declares it so.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(thing: Any, ensure_ascii: bool = False, indent: Any = None, **how: Any) -> str:
    return json.dumps(thing, ensure_ascii=ensure_ascii, indent=indent, **how)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _now(form: str) -> str:
    return datetime.now().strftime(form)
