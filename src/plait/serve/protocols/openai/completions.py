"""`/v1/completions` and `/v1/chat/completions`, whole or as server-sent events."""

from __future__ import annotations

import secrets
import string
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from msgspec import Struct

from plait.serve.http.answers import Answer, encode
from plait.serve.http.operations import Exchange, Operation
from plait.serve.protocols.openai.common import ERRORS, error_of, read
from plait.serve.protocols.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from plait.serve.refusals import as_refusal
from plait.serve.scheduling.reply_queue import Replies
from plait.serve.services.generation import MOST_REPLIES, gathered
from plait.tasks import Generation
from plait.tasks.recipe import Task

# Gives the choice for a reply's number and a piece of it, which may be its first.
Choice = Callable[[int, Generation, bool], dict[str, Any]]

# The bytes that rendering and tokenising a prompt may take, for each of its own.
_TOKENISING = 100
_EVENTS = "text/event-stream"
# The second keeps nginx from holding the events back.
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Completion(Struct, omit_defaults=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[dict[str, Any]]
    usage: Usage | None = None


async def chat(exchange: Exchange) -> Answer:
    """Replies to a chat."""
    request = read(exchange, ChatRequest)

    def choice(index: int, piece: Generation, is_first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        if piece.text or is_first:
            message["content"] = piece.text or (None if piece.tool_calls else "")
        if piece.tool_calls:
            calls = enumerate(piece.tool_calls)
            message["tool_calls"] = [_call(x, n if request.stream else None) for n, x in calls]
        return {"delta" if request.stream else "message": message}

    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    return await _answer(exchange, request, [request.chat()], choice, "chatcmpl", kind)


async def complete(exchange: Exchange) -> Answer:
    """Continues a text."""
    request = read(exchange, CompletionRequest)
    prompts = request.prompts()

    def choice(index: int, piece: Generation, is_first: bool) -> dict[str, Any]:
        echo = prompts[index // request.n] if request.echo and is_first else ""
        return {"text": echo + piece.text}

    return await _answer(exchange, request, prompts, choice, "cmpl", "text_completion")


def _call(call: Any, index: int | None) -> dict[str, Any]:
    # Mistral's templates take only ids of nine letters and digits.
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    whole = {"id": name, "type": "function", "function": call}
    return whole if index is None else whole | {"index": index}


async def _answer(
    exchange: Exchange,
    request: GenerationRequest,
    prompts: Sequence[Any],
    choice: Choice,
    prefix: str,
    kind: str,
) -> Answer:
    service = exchange.find(request.model, Task.GENERATE).generation
    assert service
    exchange.claim.add(_TOKENISING * len(exchange.body) * min(request.n, MOST_REPLIES))
    replies = await service.open(prompts, request.n, request.choices(), exchange.claim)
    exchange.stack.enter_context(closing(replies))
    head = f"{prefix}-{secrets.token_hex(12)}", kind, int(time.time()), exchange.model
    read = sum(stream.prompt_length for stream in replies.streams[:: request.n])

    def completion(pieces: Iterable[tuple[int, Generation, bool]], written: int | None) -> bytes:
        choices = [
            {"index": n, **choice(n, x, first), "logprobs": None, "finish_reason": x.finish_reason}
            for n, x, first in pieces
        ]
        usage = None if written is None else Usage(read, written, read + written)
        return encode(Completion(*head, choices, usage))

    if request.stream:
        wants_usage = bool(request.stream_options and request.stream_options.include_usage)
        return Answer(_events(replies, completion, wants_usage), _EVENTS, _UNBUFFERED)
    whole = await gathered(replies)
    written = sum(len(reply.tokens) for reply in whole)
    return Answer([completion(((n, x, True) for n, x in enumerate(whole)), written)])


async def _events(
    replies: Replies, completion: Callable[[Any, int | None], bytes], wants_usage: bool
) -> AsyncIterator[bytes]:
    begun: set[int] = set()
    written = 0

    def event(index: int, piece: Generation) -> bytes:
        is_first = index not in begun
        begun.add(index)
        return b"data: %b\n\n" % completion([(index, piece, is_first)], None)

    try:
        async for index, piece in replies:
            written += len(piece.tokens)
            # OpenAI's client takes a call for finished only at a later chunk.
            if piece.tool_calls:
                yield event(index, replace(piece, finish_reason=None))
                piece = replace(piece, text="", tool_calls=())
            if piece.text or piece.finish_reason:
                yield event(index, piece)
    # The status has been sent, so the error is an event.
    except Exception as error:
        yield b"data: %b\n\n" % encode(error_of(as_refusal(error)))
        return
    if wants_usage:
        yield b"data: %b\n\n" % completion([], written)
    yield b"data: [DONE]\n\n"


OPERATIONS = (
    Operation(["/v1/chat/completions"], chat, ERRORS, Completion, ChatRequest, [_EVENTS]),
    Operation(["/v1/completions"], complete, ERRORS, Completion, CompletionRequest, [_EVENTS]),
)
