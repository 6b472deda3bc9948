"""`plait chat`: a conversation with a language model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from plait.cli import flags
from plait.cli.messages import say
from plait.support.errors import InputError
from plait.support.options import Options
from plait.support.text_tables import printable_lines
from plait.tasks.generation.opening import open_generator


def chat(
    options: Options,
    model: flags.Source,
    system: flags.System = None,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    seed: flags.Seed = None,
) -> None:
    """Talk to a language model. Each line is a message, and Ctrl-C ends a reply."""
    choices = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    messages = [] if system is None else [{"role": "system", "content": system}]
    with open_generator(model, options) as generator:
        for line in _lines():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = _shown(generator.stream(asked, **choices))  # type: ignore[arg-type]
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                say(f"error: {error}")
            else:
                messages = [*asked, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _shown(pieces: Any) -> str:
    """The reply as far as it got, once it has been written out."""
    reply = ""
    try:
        with closing(pieces):
            for piece in pieces:
                reply += piece.text
                # A model may be led to write escape codes. Tabs are its code's indentation.
                print(*map(printable_lines, piece.text.split("\t")), sep="\t", end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print()
    return reply
