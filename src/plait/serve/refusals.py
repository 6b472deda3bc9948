"""Why a request gets no result. Each protocol puts that in its own form."""

from __future__ import annotations

import logging
import math
import traceback
from collections.abc import Mapping
from http import HTTPStatus

from plait.support.errors import BackendError, InputError, PlaitError, UnsupportedError

logger = logging.getLogger("plait.serve")

_LONGEST_MESSAGE = 2000


class Refusal(PlaitError):
    def __init__(self, status: HTTPStatus, message: str, headers: Mapping[str, str] = {}) -> None:
        # A message may quote the request, and gRPC carries it in a header.
        super().__init__(message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode())
        self.status, self.headers = status, headers


def too_large(message: str) -> Refusal:
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def later(status: HTTPStatus, message: str, seconds: float = 1) -> Refusal:
    # OpenAI's clients ignore a longer wait.
    return Refusal(status, message, {"retry-after": str(min(max(math.ceil(seconds), 1), 60))})


def overloaded(reason: str, seconds: float = 1) -> Refusal:
    return later(HTTPStatus.TOO_MANY_REQUESTS, f"the server is overloaded: {reason}", seconds)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError | UnsupportedError):
        return Refusal(HTTPStatus.BAD_REQUEST, str(error))
    if isinstance(error, BackendError) and str(error).startswith("out of memory"):
        return too_large(str(error))
    log_fault(error)
    said = str(error) if isinstance(error, PlaitError) else "the server has a fault: see its log"
    return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, said)


def log_fault(error: BaseException) -> None:
    """Without its message, which may quote a request."""
    where = "".join(traceback.format_tb(error.__traceback__))
    logger.error("a request failed with %s:\n%s", type(error).__name__, where)
