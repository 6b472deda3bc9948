"""`plait chat`: a conversation with a language model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, Any

from typer import Option

from plait.cli import flags
from plait.cli.messages import say
from plait.support.errors import InputError
from plait.support.options import Options
from plait.support.text_tables import printable_lines
from plait.tasks import Generator

_OPTIONS = "backends", "strict", "placement", "pin", "executor", "precision", "threads"


def chat(
    options: Options,
    model: flags.Source,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="Of each reply.", min=1)] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 is greedy. By default, the model's own.", min=0)
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Makes replies repeatable.", min=0)
    ] = None,
) -> None:
    """Talk to a language model. Each line is a message, and Ctrl-C ends a reply."""
    chosen = {name: getattr(options, name) for name in _OPTIONS}
    choices = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    messages = [] if system is None else [{"role": "system", "content": system}]
    with Generator(model, **chosen, cache_dir=options.cache_dir or False) as generator:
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
