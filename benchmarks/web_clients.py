"""Servers as processes, and an HTTP client that costs them as little of the cores as it can."""

from __future__ import annotations

import asyncio
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

import httptools
import psutil


@dataclass
class Server:
    port: int
    process: psutil.Process

    def _all(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def suspend(self) -> None:
        for each in self._all():
            each.suspend()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """It runs only within this, since an idle server may poll."""
        for each in self._all():
            each.resume()
        try:
            yield
        finally:
            self.suspend()


@contextmanager
def started(
    line: Sequence[str], environment: Mapping[str, str] | None = None, folder: Path | None = None
) -> Iterator[Server]:
    """The port goes after the command line. It must answer `/health` once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [*line, str(port)], env=environment, cwd=folder, stdout=quiet, stderr=quiet
    ) as own:
        server = Server(port, psutil.Process(own.pid))
        try:
            while not _is_ready(port):
                if own.poll() is not None:
                    raise SystemExit(f"this did not start: {' '.join(line)} {port}")
                time.sleep(0.2)
            server.suspend()
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in server._all():
                    each.kill()


def _is_ready(port: int) -> bool:
    try:
        urlopen(f"http://127.0.0.1:{port}/health").close()
    except OSError:
        return False
    return True


def request(path: str, content: object) -> bytes:
    body = json.dumps(content).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


class Connection(asyncio.Protocol):
    """It is kept alive, and has one request at a time."""

    @staticmethod
    async def to(port: int) -> Connection:
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(Connection, "127.0.0.1", port))[1]

    def __init__(self) -> None:
        self._parser, self._answer = httptools.HttpResponseParser(self), None

    async def ask(self, spelt: bytes) -> tuple[int, bytes]:
        self._chunks, self._answer = [], asyncio.get_running_loop().create_future()
        self.transport.write(spelt)
        return await self._answer

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionError("the server has closed the connection"))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._answer.set_result((self._parser.get_status_code(), b"".join(self._chunks)))
