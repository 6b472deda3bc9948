"""What a route answers. A large answer is made and sent in pieces, as fast as its client reads."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from plait.ir import Array
from plait.serve.refusals import Refusal

T = TypeVar("T")
Buffer = bytes | memoryview

JSON = "application/json"
_PIECE_BYTES, _PIECE_ITEMS = 256 << 10, 64
# A browser must not take an error that quotes a request for a page.
_ALWAYS = {"x-content-type-options": "nosniff"}

encode = msgspec.json.encode


@dataclass(frozen=True)
class Answer:
    """A list of buffers has a known length, and anything else is sent in chunks."""

    body: list[Buffer] | Iterator[bytes] | AsyncIterator[bytes]
    media_type: str = JSON
    headers: Mapping[str, str] = field(default_factory=dict)
    status: HTTPStatus = HTTPStatus.OK

    @staticmethod
    def of(content: object, headers: Mapping[str, str] = {}) -> Answer:
        return Answer([encode(content)], JSON, headers)

    @staticmethod
    def of_list(
        items: Sequence[T],
        form: Callable[[int, T], object],
        around: Callable[[Any], object] = lambda listed: listed,
        headers: Mapping[str, str] = {},
    ) -> Answer:
        """The JSON of `around(list)`, where the list has `form(index, item)` for each item."""
        if len(items) <= _PIECE_ITEMS:
            return Answer.of(around([form(*each) for each in enumerate(items)]), headers)
        before, after = encode(around(msgspec.Raw(b"\0"))).split(b"\0")

        def pieces() -> Iterator[bytes]:
            for start in range(0, len(items), _PIECE_ITEMS):
                own = enumerate(items[start : start + _PIECE_ITEMS], start)
                yield (b"," if start else before + b"[") + encode([form(*x) for x in own])[1:-1]
            yield b"]" + after

        return Answer(pieces(), JSON, headers)

    async def send(self, send: Send, seconds: float) -> None:
        """A client that reads nothing for so many `seconds` counts as gone."""

        async def sent(message: Message) -> None:
            try:
                async with asyncio.timeout(seconds):
                    await send(message)
            except OSError:  # A timeout is one too.
                raise ClientDisconnect from None

        body, headers = self.body, {"content-type": self.media_type, **_ALWAYS, **self.headers}
        if isinstance(body, list):
            headers["content-length"] = str(size := sum(map(len, body)))
        spelt = [(name.encode(), value.encode()) for name, value in headers.items()]
        await sent({"type": "http.response.start", "status": int(self.status), "headers": spelt})
        if isinstance(body, list) and size <= _PIECE_BYTES:
            return await sent({"type": "http.response.body", "body": b"".join(body)})
        async for piece in body if isinstance(body, AsyncIterator) else _in_turn(body):
            await sent({"type": "http.response.body", "body": piece, "more_body": True})
        return await sent({"type": "http.response.body"})


async def _in_turn(buffers: Iterable[Buffer]) -> AsyncIterator[bytes]:
    for buffer in buffers:
        for start in range(0, len(buffer), _PIECE_BYTES):
            yield bytes(buffer[start : start + _PIECE_BYTES])
            await asyncio.sleep(0)


def require_finite(arrays: Iterable[Array], what: str, remedy: str = "") -> None:
    """The JSON library would write null."""
    if not all(np.isfinite(each).all() for each in arrays):
        message = f"{what} has NaN or an infinity, which JSON cannot hold{remedy}"
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, message)
