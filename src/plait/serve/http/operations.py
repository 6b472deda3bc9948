"""One route, from its guards to its answer. A client that leaves cancels whatever it waits for."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from plait.serve.access import Access
from plait.serve.catalogue import Catalogue, Served
from plait.serve.http.answers import JSON, Answer, encode
from plait.serve.http.body import read_body
from plait.serve.refusals import Refusal, as_refusal
from plait.serve.scheduling.memory import Claim
from plait.tasks.recipe import Task

# In the metrics, as nginx has it.
CLIENT_LEFT = 499


class ErrorForm(NamedTuple):
    """How a protocol spells a refusal."""

    schema: type
    spell: Callable[[Refusal], object]

    def answer(self, refusal: Refusal) -> Answer:
        return Answer([encode(self.spell(refusal))], JSON, refusal.headers, refusal.status)


class Exchange:
    """One request. What it enters in `stack` lasts until it has been answered."""

    def __init__(self, catalogue: Catalogue, scope: Scope, stack: ExitStack) -> None:
        self.catalogue, self.scope, self.stack = catalogue, scope, stack
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        self.path: Mapping[str, str] = scope.get("path_params", {})
        self.claim = stack.enter_context(Claim(catalogue.memory))
        self.body, self.model = b"", ""

    def find(self, name: str | None, *tasks: Task) -> Served:
        served = self.catalogue.find(name, *tasks)
        self.model = served.name
        return served


@dataclass(frozen=True)
class Operation:
    """It is a POST if it has a `request`. The handler's docstring describes it in OpenAPI."""

    paths: Sequence[str]
    handler: Callable[[Exchange], Awaitable[Answer]]
    errors: ErrorForm
    response: Any = None
    request: Any = None
    other_media: Sequence[str] = ()  # Of its answer, beside JSON.
    needs_key: bool = True

    @property
    def method(self) -> str:
        return "POST" if self.request else "GET"


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application."""

    operation: Operation
    catalogue: Catalogue
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        operation, catalogue, status = self.operation, self.catalogue, CLIENT_LEFT
        with ExitStack() as stack, suppress(ClientDisconnect):
            exchange = Exchange(catalogue, scope, stack)
            try:
                answer = await self._answer(exchange, receive)
            except ClientDisconnect:
                raise
            except Exception as error:
                answer = operation.errors.answer(as_refusal(error))
            await answer.send(send, catalogue.limits.client_seconds)
            status = answer.status
        catalogue.metrics.requests.labels(exchange.model, operation.paths[0], int(status)).inc()

    async def _answer(self, exchange: Exchange, receive: Receive) -> Answer:
        operation, headers, limits = self.operation, exchange.headers, self.catalogue.limits
        self.access.check_page(headers)
        if operation.needs_key:
            self.access.check_key(headers.get("authorization", ""))
        if operation.request:
            exchange.body = await read_body(headers, receive, limits, exchange.claim)
            exchange.stack.enter_context(_until_disconnect(receive))
        return await operation.handler(exchange)


@contextmanager
def _until_disconnect(receive: Receive) -> Iterator[None]:
    """Once the body has been read, the only event left is that the client has gone."""
    task, has_left = asyncio.current_task(), False
    assert task

    async def watch() -> None:
        nonlocal has_left
        has_left = (await receive())["type"] == "http.disconnect" and task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    except asyncio.CancelledError:
        if not has_left or task.uncancel():
            raise
    finally:
        watcher.cancel()
