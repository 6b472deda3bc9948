"""Prompts as a job: many replies grow together, and leave in the rows' order.

It all runs on the caller's thread, where Ctrl-C interrupts even a long prompt's step. Taking a
piece from one stream runs a step for all, and the others' pieces are then ready.
"""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Generator as Closable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from plait.ir import Array
from plait.support.errors import InputError
from plait.tasks.generation.choices import Choices
from plait.tasks.generation.reply import Generation
from plait.tasks.generation.scheduler import MOST_AT_ONCE, Stream
from plait.tasks.generator import Generator
from plait.tasks.rows import ChatRow, Example, Result, Row

REPLY, FINISH_REASON = "reply", "finish_reason"
# The most that is read ahead of the earliest row whose reply is still growing.
WINDOW_ROWS, WINDOW_CHARACTERS = 1024, 4 << 20
# Finished rows gather for so many seconds, since each handful becomes a file of the journal.
SAVE_INTERVAL = 1.0


def reply_outputs(text: str, finish_reason: str) -> dict[str, Array]:
    """As UTF-8, since NumPy's strings would be padded to the longest, and lose a final NUL."""
    texts = {REPLY: text, FINISH_REASON: finish_reason}
    return {name: np.frombuffer(each.encode(), np.uint8) for name, each in texts.items()}


@dataclass
class _Request:
    row: Row
    pieces: Stream[Generation] | None = None  # Until the reply has ended.
    texts: list[str] = field(default_factory=list)
    outputs: dict[str, Array] = field(default_factory=dict)

    def advance(self) -> None:
        assert self.pieces
        try:
            piece = next(self.pieces)
        except InputError as error:
            self.fail(error)
            return
        self.texts.append(piece.text)
        if piece.finish_reason:
            self.outputs = reply_outputs("".join(self.texts), piece.finish_reason)
            self.close()

    def fail(self, error: InputError) -> None:
        self.row = self.row.failed(f"gets no reply: {error}")
        self.close()

    def close(self) -> None:
        if self.pieces:
            self.pieces.close()
        self.pieces, self.texts = None, []


class GenerationJob:
    def __init__(self, generator: Generator, choices: Choices, prefix: str | None) -> None:
        """`prefix` goes before each text."""
        self._generator, self._choices, self._prefix = generator, choices, prefix or ""
        self.is_chat = generator.chat_template is not None and not choices.raw
        if choices.system is not None and not self.is_chat:
            cause = "`raw=` leaves it out" if choices.raw else "the model has none"
            raise InputError(f"`system=` needs a chat template, and {cause}")
        self._arguments: dict[str, Any] = {
            "max_tokens": choices.max_tokens,
            "temperature": choices.temperature,
            # The same for every row, so that a reply does not depend even on the row's place.
            "seed": choices.seed,
            "stop": choices.stop or (),
            "schema": choices.schema and _read_schema(choices.schema),
        }
        # A fault in these is the run's, and must not pass for one of each row. Nothing runs yet.
        generator.stream([0], **self._arguments).close()

    def settings(self) -> dict[str, Any]:
        """Flags are spelt out, since to the journal a zero or an empty text is no setting."""
        choices = self._choices
        flags = {
            "--max-tokens": choices.max_tokens,
            "--temperature": choices.temperature,
            "--seed": choices.seed,
            "--stop": choices.stop and sorted(set(choices.stop)),
            "--system": choices.system,
            "--prompt": self._prefix or None,
        }
        bulky = {"the schema": self._arguments["schema"]} | self._generator.conventions()
        return (
            {name: None if x is None else repr(x) for name, x in flags.items()}
            | {"--raw": choices.raw}
            | {name: _fingerprint(x) for name, x in bulky.items()}
        )

    def batches(self, rows: Iterable[Row]) -> Iterator[list[Example]]:
        """Of one row each, since a row joins the others whenever there is room."""
        return ([(row, None)] for row in rows)

    def run(self, batches: Iterable[list[Example]]) -> Closable[list[Result], None, None]:
        """A bad row comes alone, so that those before it are saved if it stops the run."""
        ready: list[Result] = []
        due = time.monotonic() + SAVE_INTERVAL
        requests = self._requests(row for row, _ in chain.from_iterable(batches))
        try:
            for finished in requests:
                for request in finished:
                    if request.row.error and not request.row.is_empty:
                        yield from filter(None, [ready, [(request.row, {})]])
                        ready = []
                    else:
                        ready.append((request.row, request.outputs))
                if ready and (time.monotonic() >= due or len(ready) >= WINDOW_ROWS):
                    yield ready
                    ready, due = [], time.monotonic() + SAVE_INTERVAL
        finally:
            requests.close()
        if ready:
            yield ready

    def _requests(self, rows: Iterator[Row]) -> Closable[list[_Request], None, None]:
        """After each turn, those that have finished and have no unfinished one before them."""
        window: deque[_Request] = deque()
        live: list[_Request] = []
        most, characters = self._choices.concurrency or MOST_AT_ONCE, 0
        try:
            while True:
                has_room = len(window) < WINDOW_ROWS and characters < WINDOW_CHARACTERS
                if len(live) < most and has_room and (row := next(rows, None)):
                    window.append(request := self._request(row))
                    characters += len(row.text)
                    live += [request] if request.pieces else []
                elif not live:
                    return
                else:
                    live[0].advance()
                    for request in live:
                        while request.pieces and request.pieces.is_ready:
                            request.advance()
                live = [request for request in live if request.pieces]
                finished = []
                while window and not window[0].pieces:
                    finished.append(window.popleft())
                    characters -= len(finished[-1].row.text)
                yield finished
        finally:
            for request in live:
                request.close()

    def _request(self, row: Row) -> _Request:
        request = _Request(row)
        if not row.error:
            try:
                request.pieces = self._generator.stream(self._prompt(row), **self._arguments)
            except InputError as error:
                request.fail(error)
        return request

    def _prompt(self, row: Row) -> Any:
        if isinstance(row, ChatRow):
            if self._prefix or self._choices.raw:
                flag = "`prompt=`" if self._prefix else "`raw=`"
                raise InputError(f"it holds messages, and {flag} is for texts")
            messages = json.loads(row.text)
        elif self.is_chat:
            messages = [{"role": "user", "content": self._prefix + row.text}]
        else:
            return self._prefix + row.text
        if (system := self._choices.system) is None or messages[0].get("role") == "system":
            return messages
        return [{"role": "system", "content": system}, *messages]


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the schema {str(path)!r}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the schema {str(path)!r} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f"the schema {str(path)!r} is not a JSON object")
    return schema


def _fingerprint(thing: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(thing).encode())
