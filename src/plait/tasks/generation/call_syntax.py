"""How a model spells a call of a tool, as its own chat template shows.

Each family has its own spelling. Rather than a table of them, the template renders made-up calls,
and the text around their names and arguments is the syntax.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from plait.support.errors import InputError

# Takes messages and tools.
Render = Callable[[list[Any], list[Any]], str]

_NAME, _ARGUMENTS, _WORDS = "probe_function", {"probe_key": "probe_value"}, "PROBE_WORDS"
# Mistral's templates take only ids of nine letters and digits, and have the model write one.
_ID = "a1B2c3D4e"
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
_FUNCTION = {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


@dataclass(frozen=True)
class CallSyntax:
    """`opening NAME between ARGUMENTS closing`, with `joint NAME between ARGUMENTS` for more."""

    opening: str
    between: str
    joint: str | None  # None if a reply holds only one call.
    closing: str

    @property
    def tag(self) -> str:
        """What tells a call from the text before it. Without one, a call begins its reply."""
        found = re.match(r"<[^<>\s]+>|\[[A-Z_]+\]", self.opening)
        return found[0] if found else ""

    @property
    def has_ids(self) -> bool:
        return _ID in self.between + self.closing


def syntax_of(render: Render, ends: Iterable[str]) -> CallSyntax | None:
    """None if the template has no place for tools, or writes their arguments otherwise than JSON.

    `ends` are the tokens that end a reply.
    """

    def chat(*answers: Any) -> str:
        messages = [{"role": "user", "content": "Probe."}]
        messages += [{"role": "assistant", "content": ""} | each for each in answers]
        return render(messages, [{"type": "function", "function": _FUNCTION}])

    def around(count: int) -> list[str]:
        before, _, after = chat({"content": _WORDS}).partition(_WORDS)
        whole = chat({"tool_calls": [_CALL] * count})
        start = next((n for n, x in enumerate(before) if whole[n : n + 1] != x), len(before))
        reply = whole[start:].removesuffix(after)
        reply = reply[: min((reply.index(end) for end in ends if end in reply), default=None)]
        return re.split(f"{_NAME}|{re.escape(json.dumps(_ARGUMENTS))}", reply.strip())

    syntax = None
    # A template refuses what its model cannot do, such as two calls at once.
    with suppress(InputError):
        if (
            _NAME in chat()
            and len(one := around(1)) == 3
            and one[0]
            and "probe" not in "".join(one)
        ):
            syntax = CallSyntax(one[0], one[1], None, one[2])
            if len(two := around(2)) == 5 and [two[0], two[3], two[4]] == one:
                syntax = CallSyntax(one[0], one[1], two[2], one[2])
    return syntax
