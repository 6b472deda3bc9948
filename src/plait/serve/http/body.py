"""Reads a request's body within the limits on its size and on slow clients."""

from __future__ import annotations

import asyncio
import codecs
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from plait.serve.limits import Limits
from plait.serve.refusals import Refusal, too_large
from plait.serve.scheduling.memory import Claim
from plait.support.errors import InputError

T = TypeVar("T")

# A client that keeps up this many bytes a second never runs out of time.
LEAST_RATE = 100_000
# How many times its size JSON may take as Python's objects. Only `[{},{},…]` comes near it.
_JSON_EXPANSION = 24
_PIECE = 1 << 20


async def read_body(
    headers: Mapping[str, str], receive: Receive, limits: Limits, claim: Claim
) -> bytes:
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        message = "a body may be compressed only with gzip or deflate"
        raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
    stated = headers.get("content-length", "")
    _check_size(int(stated) if stated.isdecimal() else 0, limits)
    chunks, size, has_more = [], 0, True
    deadline = asyncio.get_running_loop().time() + limits.client_seconds
    while has_more:
        try:
            async with asyncio.timeout_at(deadline + size / LEAST_RATE):
                event = await receive()
        except TimeoutError:
            message = "the request's body came too slowly"
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, message, {"connection": "close"}) from None
        if event["type"] != "http.request":
            raise ClientDisconnect
        chunks.append(chunk := event.get("body", b""))
        _check_size(size := size + len(chunk), limits)
        claim.add(len(chunk))
        has_more = event.get("more_body", False)
    body = b"".join(chunks)
    if encoding == "identity":
        return body
    return await asyncio.to_thread(_decompressed, body, limits, claim)


def _check_size(size: int, limits: Limits, when: str = "") -> None:
    if size > limits.body_bytes:
        raise too_large(f"the request's body has over {limits.body_bytes:,} bytes{when}")


def _decompressed(body: bytes, limits: Limits, claim: Claim) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # It takes either header.
    pieces: list[bytes] = []
    try:
        while not inflater.eof and (piece := inflater.decompress(body, _PIECE)):
            _check_size(len(pieces) * _PIECE + len(piece), limits, " once it is decompressed")
            claim.add(len(piece))
            pieces.append(piece)
            body = inflater.unconsumed_tail
    except zlib.error as error:
        raise InputError(f"the request's body cannot be decompressed: {error}") from None
    if not inflater.eof or inflater.unused_data:
        raise InputError("the request's body is not one whole compressed stream")
    return b"".join(pieces)


def decode(text: bytes, kind: type[T] | Any, claim: Claim) -> T:
    # Texts take about their own size, and it is the count of values that makes JSON grow.
    values = text.count(b",") + text.count(b"[") + text.count(b":")
    claim.add(min(4 * len(text) + 64 * values, _JSON_EXPANSION * len(text)))
    with malformed():
        decoded: T = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=kind)
    return decoded


@contextmanager
def malformed() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"the request is malformed: {error}") from None
    except RecursionError:
        raise InputError("the request is nested too deeply") from None
