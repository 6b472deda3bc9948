"""What OpenAI's routes share: how a request is read, and how it is refused."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from plait.serve.http.body import decode, malformed
from plait.serve.http.operations import ErrorForm, Exchange
from plait.serve.refusals import Refusal
from plait.support.errors import InputError

T = TypeVar("T", bound=Struct)

# These tell OpenAI who is calling and what it may cache, and change no result.
_WITHOUT_EFFECT = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
# Plait lacks these, and takes only the value that asks for nothing.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "logprobs": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "top_logprobs": (0,),
}
_CODES = {
    HTTPStatus.UNAUTHORIZED: "invalid_api_key",
    HTTPStatus.NOT_FOUND: "model_not_found",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_exceeded",
}


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(Struct):
    error: ErrorDetail


def error_of(refusal: Refusal) -> OpenAIError:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    return OpenAIError(ErrorDetail(str(refusal), kind, None, _CODES.get(refusal.status)))


ERRORS = ErrorForm(OpenAIError, error_of)


def read(exchange: Exchange, kind: type[T]) -> T:
    """A parameter that is null counts as left out. Any other that `kind` lacks is an error."""
    given: dict[str, Any] = decode(exchange.body, dict, exchange.claim)
    kept = {name: value for name, value in given.items() if not _is_idle(name, value)}
    if unknown := [name for name in kept if name not in kind.__struct_fields__]:
        raise InputError(f"the parameter {unknown[0]!r:.100} is not supported")
    with malformed():
        return msgspec.convert(kept, kind, str_keys=True)


def _is_idle(name: str, value: Any) -> bool:
    # By type too, since `logprobs=0` asks a completion for the chosen tokens' own.
    idle = any(type(value) is type(x) and value == x for x in _IDLE_VALUES.get(name, ()))
    # Hugging Face's client sends this for a server that it knows only by its address.
    idle |= (name, value) == ("model", "dummy")
    return idle or value is None or name in _WITHOUT_EFFECT
