"""The tools that a chat offers, and how a template that knows of none is told about them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import xxhash

from plait.support.errors import InputError
from plait.tasks.generation.call_syntax import CallSyntax
from plait.tasks.rows import listed

# That of Hermes and Qwen, which more models have met than any other.
COMMON_SYNTAX = CallSyntax(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
)
_INSTRUCTIONS = """You can call these functions:
{}

To call one, write this, and wait for the result:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments, in JSON}}}}
</tool_call>"""


@dataclass(frozen=True)
class Offer:
    """The tools of one request."""

    shown: list[Any]  # To the model.
    callable: dict[str, Mapping[str, Any]]  # The functions, by name.
    is_required: bool
    allows_several: bool

    @staticmethod
    def of(tools: Any, choice: Any, allows_several: bool) -> Offer | None:
        """None if no call is possible."""
        shown = [] if tools is None else listed(tools, "tools")
        functions = dict(_function(number, tool) for number, tool in enumerate(shown))
        if len(functions) < len(shown):
            raise InputError("two tools have the same name")
        if choice == "none" or (choice == "auto" and not shown):
            return None
        if choice in ("auto", "required") and shown:
            return Offer(shown, functions, choice == "required", bool(allows_several))
        if (name := str(_function_in(choice).get("name"))) not in functions:
            raise InputError(
                "tool_choice must be 'auto', 'none', or with tools 'required' or "
                f"{{'function': {{'name': ...}}}} for one of them; found {choice!r:.80}"
            )
        return Offer(shown, {name: functions[name]}, True, False)


def _function_in(thing: Any) -> Mapping[str, Any]:
    function = thing.get("function") if isinstance(thing, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _function(number: int, tool: Any) -> tuple[str, Mapping[str, Any]]:
    function = _function_in(tool)
    if not isinstance(name := function.get("name"), str) or not re.fullmatch(r"[\w.-]+", name):
        raise InputError(
            f"tool {number} must have a 'function' with a 'name' of letters, digits and _ . -"
        )
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise InputError(f"the parameters of tool {name!r} must be a JSON schema as a dict")
    return name, function


def with_parsed_calls(number: int, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates take a call's arguments as a dict, where OpenAI's clients give its JSON."""
    calls = []
    for call in listed(message["tool_calls"], f"the tool_calls of message {number}"):
        name, arguments = (_function_in(call).get(key) for key in ("name", "arguments"))
        with suppress(TypeError, ValueError, RecursionError):  # What a model wrote may be no JSON.
            arguments = json.loads(arguments or "{}")
        if not isinstance(name, str):
            raise InputError(f"each call in message {number} must have a 'function' with a 'name'")
        calls.append({**call, "function": {"name": name, "arguments": arguments}})
    return {**message, "content": message.get("content") or "", "tool_calls": calls}


def with_short_ids(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of nine letters and digits, for the templates that take no others."""

    def short(thing: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        if key not in thing or re.fullmatch("[a-zA-Z0-9]{9}", name := str(thing[key])):
            return thing
        return {**thing, key: xxhash.xxh3_64_hexdigest(name.encode(errors="replace"))[:9]}

    calls = [short(call, "id") for call in message.get("tool_calls") or ()]
    return {**short(message, "tool_call_id"), **({"tool_calls": calls} if calls else {})}


def in_plain_words(messages: Sequence[Any], tools: Sequence[Any], has_system: bool) -> list[Any]:
    """The same chat, with its tools, calls and results in the contents of the usual roles."""
    turns = [
        ("user", f"<tool_response>\n{x['content']}\n</tool_response>")
        if x["role"] == "tool"
        else (x["role"], _with_calls(x))
        for x in messages
    ]
    if tools:
        instructions = _INSTRUCTIONS.format("\n".join(_json(each["function"]) for each in tools))
        turns.insert(turns[0][0] == "system", ("system" if has_system else "user", instructions))
    # Many templates insist that the roles alternate.
    runs = groupby(turns, itemgetter(0))
    return [{"role": role, "content": "\n\n".join(text for _, text in run)} for role, run in runs]


def _with_calls(message: Mapping[str, Any]) -> str:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = [f"<tool_call>\n{_json(function)}\n</tool_call>" for function in functions]
    return "\n".join(filter(None, [message["content"], *calls]))


def _json(thing: Any) -> str:
    try:
        return json.dumps(thing, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"a tool or a call is not JSON: {error}") from None
