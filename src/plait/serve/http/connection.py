"""Limits that only a connection can keep: on a request's head, and on a client that stalls.

uvicorn would wait for a head for ever, whatever its size, and keep what a client does not read.
"""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_HEAD_BYTES = 64 << 10
_MOST_PIPELINED = 64
_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n\r\n"


class Connection(HttpToolsProtocol):
    def __init__(self, seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._seconds = seconds
        self._head_bytes = 0  # Since the last head or piece of a body, so trailers count too.
        self._deadlines: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect("head")

    def connection_lost(self, exc: Exception | None) -> None:
        for deadline in self._deadlines.values():
            deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MOST_HEAD_BYTES:
            self.transport.write(_HEAD_TOO_LARGE)
            self.transport.close()

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= _MOST_PIPELINED:
            raise OverflowError  # The parser stops, and uvicorn closes the connection.
        self._head_bytes = 0
        self._met("head")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._expect("head")
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._expect("reading")
        super().pause_writing()

    def resume_writing(self) -> None:
        self._met("reading")
        super().resume_writing()

    def _expect(self, event: str) -> None:
        self._met(event)
        self._deadlines[event] = self.loop.call_later(self._seconds, self.transport.abort)

    def _met(self, event: str) -> None:
        if deadline := self._deadlines.pop(event, None):
            deadline.cancel()
